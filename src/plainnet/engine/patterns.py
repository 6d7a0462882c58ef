"""Find what the kernels can run. A layer is known by the code that calling it would run, never by its name."""

from collections.abc import Container, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from plainnet.engine.snapshot import FrozenParameter
from plainnet.engine.steps import HALVING, Block, MaxPool, ResponseNorm, Step, uses_batch_statistics
from plainnet.engine.strides import Layout
from plainnet.kernels.constants import RELU, TANH

CPU = torch.device("cpu")
WIDEST_VECTOR = 16
_MOST_FOLDED_CHANNELS = 64
_FEWEST_CHANNEL_PAIRS = 24  # inputs x filters. With fewer, PyTorch is as quick, and its sums of zeros stay zero
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_own_hooks = attrgetter(*_HOOKS)
_global_hooks = attrgetter(*(f"_global{table}" for table in _HOOKS))
_METHODS = ("__call__", "forward", "_conv_forward", "_check_input_dim")


def has_hooks(module: nn.Module) -> bool:
    return any(_own_hooks(module)) or any(_global_hooks(nn.modules.module))


def has_old_backward_hooks(module: nn.Module) -> bool:
    """`register_backward_hook` shows the gradients of a layer's last operation, so that must be PyTorch's own."""
    if nn.modules.module._global_backward_hooks and not nn.modules.module._global_is_full_backward_hook:
        return True
    is_hooked = module._backward_hooks and not module._is_full_backward_hook
    return bool(is_hooked) or any(
        has_old_backward_hooks(child) for child in module._modules.values() if child is not None
    )


def _has_code_of(kind: type, stock: type) -> bool:
    return all(getattr(kind, name, None) is getattr(stock, name, None) for name in _METHODS)


def acts_as(module: nn.Module, stock: type[nn.Module]) -> bool:
    """Whether calling `module` runs the code of `stock` and nothing else, so that no one can see it being skipped."""
    kind: type = type(module)
    if kind is not stock and not (issubclass(kind, stock) and _has_code_of(kind, stock)):
        return False
    return (
        vars(module).keys().isdisjoint(_METHODS) and "parametrizations" not in module._modules and not has_hooks(module)
    )


def is_layer(path: str, module: nn.Module) -> bool:
    """Whether it has no children, but for the parametrisations of its weights, and is not one of those."""
    return "parametrizations" not in path and not module._modules.keys() - {"parametrizations"}


def does_nothing(module: nn.Module) -> bool:
    return acts_as(module, nn.Identity) or (
        not module.training and (acts_as(module, nn.Dropout) or acts_as(module, nn.Dropout2d))
    )


def is_plain(tensor: Any, device: torch.device = CPU, dtypes: Container[Any] = (torch.float32,)) -> bool:
    """Whether this is ordinary memory, by default float32 on the CPU."""
    return (
        type(tensor) in (Tensor, nn.Parameter, FrozenParameter)
        and tensor.dtype in dtypes
        and tensor.device == device
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_neg()
        and torch._C._has_storage(tensor)
    )


def pytorch_is_watching() -> bool:
    """Whether PyTorch has to see each operation: to cast it, record it, replay it or differentiate it forwards."""
    return (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or forward_ad._current_level >= 0
    )


def missing_from_pytorch(module: nn.Module) -> str | None:
    """Try each of PyTorch's private names that the engine relies on. Says what went wrong, if one has gone."""
    try:
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            probe = torch.empty(0, dtype=torch.float32, device="cpu")
            _ = (
                probe._version,
                is_plain(probe),
                pytorch_is_watching(),
                has_hooks(module),
                has_old_backward_hooks(module),
            )
    except (AttributeError, TypeError) as error:
        return str(error)
    return None


def _square(value: Any) -> int | None:
    """The side, where a layer's setting is one whole number for both axes."""
    if isinstance(value, tuple | list):
        value = value[0] if 0 < len(value) <= 2 and value[0] == value[-1] and isinstance(value[-1], int) else None
    return value if isinstance(value, int) else None


def _fits(tensor: Tensor | None, channels: int, device: torch.device = CPU) -> bool:
    return tensor is None or (is_plain(tensor, device) and tensor.shape == (channels,))


class Convolution(NamedTuple):
    """The arguments of `torch.conv2d` after its input."""

    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1


def match_convolution(shape: Sequence[int], call: Convolution, device: torch.device = CPU) -> Block | None:
    """The block for `torch.conv2d` on an input of `shape`. Anything doubtful is left to PyTorch and its errors."""
    weight, bias, stride, padding, dilation, groups = call
    if len(shape) != 4 or not is_plain(weight, device) or weight.ndim != 4 or not _fits(bias, weight.shape[0], device):
        return None
    filters, channels, taps, across = weight.shape
    step = _square(stride)
    border = (
        {"valid": 0, "same": taps // 2 if step == 1 else None}.get(padding)
        if isinstance(padding, str)
        else _square(padding)
    )
    if (
        not step
        or border is None
        or not 0 <= border < taps
        or channels * groups != shape[1]
        or min(*shape, filters) < 1
    ):
        return None
    if _why_not(filters, channels, (taps, across), stride, dilation, groups):
        return None
    block = Block(weight, bias, border, step, groups)
    return block if min(block.convolved_shape(shape)) > 0 else None


def why_no_kernel(conv: nn.Conv2d) -> str | None:
    """Why this convolution has no kernel, whatever its input. None if it has one."""
    channels = conv.in_channels // conv.groups
    return _why_not(conv.out_channels, channels, conv.kernel_size, conv.stride, conv.dilation, conv.groups)


def _why_not(filters: int, channels: int, kernel: Any, stride: Any, dilation: Any, groups: int) -> str | None:
    taps = _square(kernel)
    step = _square(stride)
    if not taps or not step or _square(dilation) != 1:
        return "is dilated, or not square"
    # Folding each stride x stride square of pixels into channels turns AlexNet's 11x11 into a 3x3.
    folds = step > 1 and groups == 1 and 2 * step < taps <= 3 * step and channels * step**2 <= _MOST_FOLDED_CHANNELS
    if not folds and (step != 1 or taps not in (3, 5)):
        return f"{taps}x{taps} of stride {step} has no kernel"
    if groups > 1 and (channels % WIDEST_VECTOR or filters % (groups * WIDEST_VECTOR)):
        return f"its groups are not multiples of {WIDEST_VECTOR} channels"
    return "too few channels to gain" if channels * filters < _FEWEST_CHANNEL_PAIRS else None


def is_dense_layer(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether the kernels can run `F.linear` on these, once both are flattened behind their first axis."""
    if not is_plain(weight) or weight.ndim < 2 or not weight.is_contiguous():
        return False
    is_whole = len(weight) >= WIDEST_VECTOR and weight.numel() // len(weight) % WIDEST_VECTOR == 0
    return is_whole and x.shape[1:] == weight.shape[1:] and len(x) > 0 and _fits(bias, len(weight))


def averages_nothing(x: Tensor, output_size: Any = None) -> bool:
    """Whether `F.adaptive_avg_pool2d` on these is a plain copy, as in torchvision's networks at their own size."""
    return x.ndim == 4 and x.shape[1] > 1 and 1 < x.shape[2] == x.shape[3] == _square(output_size)


def covers_whole_map(x: Tensor, call: Convolution) -> bool:
    """Whether this convolution is a dense layer in disguise, as in timm's VGG."""
    settings = (x.ndim, _square(call.stride), _square(call.padding), _square(call.dilation), call.groups)
    return settings == (4, 1, 0, 1, 1) and is_dense_layer(x, call.weight, call.bias)


def _is_norm(module: Any, shape: Sequence[int], device: torch.device) -> bool:
    images, channels, height, width = shape
    if not acts_as(module, nn.BatchNorm2d) or module.eps <= 0:
        return False
    tensors = (module.weight, module.bias, module.running_mean, module.running_var)
    return (
        all(_fits(tensor, channels, device) for tensor in tensors)
        and all(tensor is None or tensor.is_contiguous() for tensor in tensors[2:])
        and (module.running_mean is None) == (module.running_var is None)
        and (images * height * width > 1 or not uses_batch_statistics(module))
    )


class Pooling(NamedTuple):
    """The arguments of `F.max_pool2d` after its input, which `nn.MaxPool2d` has as attributes."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False
    return_indices: bool = False


def _match_pool(module: Any, shape: Sequence[int]) -> MaxPool | None:
    return match_pooling(shape, module) if acts_as(module, nn.MaxPool2d) else None


def match_pooling(shape: Sequence[int], call: Pooling) -> MaxPool | None:
    if len(shape) != 4 or min(shape) < 1 or call.return_indices or _square(call.dilation) != 1:
        return None
    side, stride, padding = map(
        _square, (call.kernel_size, call.kernel_size if call.stride is None else call.stride, call.padding)
    )
    if not side or not stride or padding is None or not (stride > 0 and 0 <= padding <= side // 2):
        return None
    spares = [size + 2 * padding - side for size in shape[2:]]
    fits = all(spare >= 0 and not (call.ceil_mode and spare % stride) for spare in spares)
    return MaxPool(side, stride, padding) if fits else None


def _match_response_norm(module: Any, shape: Sequence[int]) -> ResponseNorm | None:
    if not acts_as(module, nn.LocalResponseNorm) or len(shape) != 4 or shape[0] < 1 or min(shape[1:]) < 2:
        return None
    usual = module.size in (3, 5, 7, 9) and module.beta == 0.75 and module.k > 0
    return ResponseNorm(module.size, module.alpha, module.k) if usual else None


def leading_steps(layers: Sequence[nn.Module], x: Tensor) -> tuple[list[Step], int, Layout | None]:
    """The steps that `layers` begins with, how many layers they cover, and the layout of their output."""
    steps: list[Step] = []
    covered = 0
    layout = Layout(x.shape, x.stride())
    while covered < len(layers) and (match := _match_step(layers[covered:], layout.shape, bool(steps), x.device)):
        step, count = match
        if not step.accepts(layout):
            break
        steps.append(step)
        covered += count
        layout = step.output_layout(layout)
    return steps, covered, layout if steps else None


def _match_step(
    layers: Sequence[Any], shape: Sequence[int], packed: bool, device: torch.device
) -> tuple[Step, int] | None:
    """The step at the start of `layers`, and how many of them it covers.

    A pool does too little to repay a change of layout, so it is taken only if the maps are `packed` already or will be
    next. A strided convolution packs its input in a way of its own, so it is taken only if they are not.
    """
    pool = _match_pool(layers[0], shape)
    if pool and not packed:
        pool = pool if len(layers) > 1 and _match_step(layers[1:], pool.output_shape(shape), True, device) else None
    if single := pool or _match_response_norm(layers[0], shape):
        return single, 1
    match = _match_block(layers, shape, device)
    return None if match and packed and match[0].stride > 1 else match


def _match_activation(module: nn.Module) -> int | None:
    return RELU if acts_as(module, nn.ReLU) else TANH if acts_as(module, nn.Tanh) else None


def _match_block(layers: Sequence[Any], shape: Sequence[int], device: torch.device) -> tuple[Block, int] | None:
    conv = layers[0]
    if not acts_as(conv, nn.Conv2d) or conv.padding_mode != "zeros":
        return None
    call = Convolution(conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    block = match_convolution(shape, call, device)
    if block is None:
        return None
    shape = block.convolved_shape(shape)
    covered = 1
    parts: dict[str, Any] = {}
    for layer in layers[1:4]:
        if "activation" not in parts and (activation := _match_activation(layer)):
            parts["activation"] = activation
            parts["activation_copies"] = activation == TANH or not layer.inplace
            parts["activation_follows_pool"] = "pool" in parts
        elif covered == 1 and _is_norm(layer, shape, device):
            parts["norm"] = layer
        elif "pool" not in parts and _match_pool(layer, shape) == HALVING:
            parts["pool"] = True
        else:
            break
        covered += 1
    return replace(block, **parts), covered

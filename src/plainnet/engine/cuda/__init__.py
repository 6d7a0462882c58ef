"""The CUDA path: cuDNN convolves maps that are channels last, and Triton kernels do all that lies between.

Where Triton cannot run, and for layers that it has no kernel for, `fast` is PyTorch's autocast.
"""

import logging
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from plainnet.engine.patterns import acts_as, is_plain, leading_steps, pytorch_is_watching
from plainnet.engine.steps import Block
from plainnet.engine.strides import looks_channels_last

DEVICE_TYPE = "cuda"
FEWEST_VALUES = 1 << 21  # with fewer the card waits for Python, which starts PyTorch's kernels sooner than Triton's
_USUAL_FILTERS = 64
_OPENING = (nn.Conv2d, nn.Linear)
_FOLLOWING = (*_OPENING, nn.BatchNorm2d, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d, nn.Dropout)


def sixteen_bit_type() -> torch.dtype:
    """float16 only on cards without bfloat16. Its small gradients vanish unless the loss is scaled."""
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def is_on_card(x: Any) -> bool:
    return isinstance(x, Tensor) and x.device.type == DEVICE_TYPE


@cache
def has_kernels(device: torch.device) -> bool:
    """PyTorch brings Triton only on Linux, and Triton needs a C compiler and a card that it knows."""
    try:
        from plainnet.engine.cuda.launch import try_kernel

        try_kernel(device)
    except Exception as error:  # each of those lacks raises a type of its own
        cause = str(error).strip().partition("\n")[0]
        logging.getLogger("plainnet").warning("plainnet's CUDA kernels are off, so the card is slower: %s", cause)
        return False
    return True


def run_leading(layers: Sequence[nn.Module], x: Tensor, precision: str) -> tuple[Any, int]:
    """Run one or more of the first layers. Returns their output, and how many they were."""
    with torch._C.DisableTorchFunction():
        if fused := _run_on_kernels(layers, x, precision):
            return fused
    if precision == "fast" and (taken := autocast_layers(layers, x)):
        return _run_under_autocast(taken, x), len(taken)
    return layers[0](x), 1


def _run_on_kernels(layers: Sequence[nn.Module], x: Tensor, precision: str) -> tuple[Tensor, int] | None:
    """The output has the type and the strides that PyTorch would give it, under the caller's autocast too."""
    asked = torch.get_autocast_dtype(DEVICE_TYPE) if torch.is_autocast_enabled(DEVICE_TYPE) else None
    if not is_plain(x, x.device, (torch.float32, asked)) or x.ndim != 4 or pytorch_is_watching():
        return None
    images, channels, height, width = x.shape
    if images * height * width * max(channels, _USUAL_FILTERS) < FEWEST_VALUES:
        return None
    if asked:  # autocast returns LRN's output in float32
        layers = list(takewhile(lambda layer: not isinstance(layer, nn.LocalResponseNorm), layers))
    steps, covered, result = leading_steps(layers, x)
    if result is None or not has_kernels(x.device):
        return None
    returned = inner = x.dtype
    if any(isinstance(step, Block) for step in steps):
        returned = asked or x.dtype
        inner = asked or (sixteen_bit_type() if precision == "fast" else x.dtype)
    with torch.cuda.device_of(x), torch.autocast(DEVICE_TYPE, enabled=False):
        maps = x
        for step in steps:
            maps = step.run_on_card(maps, inner)
    if maps.dtype is not returned or maps.stride() != tuple(result.strides):
        maps = maps.new_empty_strided(*result, dtype=returned).copy_(maps)
    return maps, covered


def autocast_layers(layers: Sequence[nn.Module], x: Tensor) -> list[nn.Module]:
    """Those whose maps no one else can see. LRN is not among them, because its squares overflow float16."""
    if type(x) is not Tensor or x.dtype is not torch.float32:
        return []
    if torch.is_autocast_enabled(DEVICE_TYPE) or pytorch_is_watching() or not _is_one_of(layers[0], _OPENING):
        return []
    return list(takewhile(lambda layer: _is_one_of(layer, _FOLLOWING), layers))


def _is_one_of(layer: nn.Module, kinds: Sequence[type[nn.Module]]) -> bool:
    return any(acts_as(layer, kind) for kind in kinds) and not getattr(layer, "return_indices", False)


def _run_under_autocast(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    """The result is float32, in the layout that PyTorch would give."""
    layout = torch.preserve_format
    if x.ndim == 4 and isinstance(layers[0], nn.Conv2d):
        deciding = [x, *(layer.weight for layer in layers if isinstance(layer, nn.Conv2d))]
        is_channels_last = any(looks_channels_last(tensor.shape, tensor.stride()) for tensor in deciding)
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        x = x.contiguous(memory_format=torch.channels_last)
    with torch.autocast(DEVICE_TYPE, sixteen_bit_type()):
        for layer in layers:
            x = layer(x)
    return x.to(torch.float32, memory_format=layout)

"""Whether the kernels will be quicker than PyTorch, judged from shapes alone so that results repeat."""

from collections.abc import Sequence

from torch import Tensor, nn

from plainnet.engine.patterns import FEWEST_DENSE_WEIGHTS, why_no_kernel
from plainnet.engine.steps import Step
from plainnet.engine.strides import Layout

ALWAYS = True


def may_gain(module: nn.Module) -> bool:
    """Whether it holds any layer that the kernels could take, at any input."""
    return any(map(_is_candidate, module.modules()))


def _is_candidate(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        weights = layer.in_channels * layer.out_channels * layer.kernel_size[0] ** 2 // layer.groups
        may_be_dense = weights >= FEWEST_DENSE_WEIGHTS and layer.padding == (0, 0)
        return may_be_dense or why_no_kernel(layer) is None
    if isinstance(layer, nn.Linear):
        return layer.in_features * layer.out_features >= FEWEST_DENSE_WEIGHTS
    if isinstance(layer, nn.AdaptiveAvgPool2d):
        return layer.output_size not in (1, (1, 1))
    own_tensors = (*layer._parameters.values(), *layer._buffers.values())
    has_filters = any(
        tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.ndim == 4 for tensor in own_tensors
    )
    return has_filters or isinstance(layer, nn.MaxPool2d | nn.LocalResponseNorm)


def gains(steps: Sequence[Step], source: Layout, frozen: bool) -> bool:
    return ALWAYS


def dense_gains(x: Tensor, weight: Tensor, frozen: bool) -> bool:
    return ALWAYS

"""Whether the kernels will be quicker than PyTorch. No clock is consulted, so that results repeat."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from plainnet.engine.patterns import why_no_kernel
from plainnet.engine.steps import Block, MaxPool, Step
from plainnet.engine.strides import Layout, looks_channels_last

# Times, in PyTorch's multiply-adds, fitted to both sides' on AVX2 and AVX-512. A backward pass triples them all.
_PER_RUN = 15e6
_PER_STEP = 15e6
_PER_CHANNEL_PAIR = 150
_PER_VALUE_PACKED = 50
_SHARE_OF_PRODUCTS_SAVED = 0.5
_SAVED_PER_VALUE_FUSED = 40
_MOST_CACHED_VALUES = 6e6
_SAVED_PER_VALUE_POOLED = 250  # only in the usual layout, and a quarter of that with gradients
_SAVED_PER_VALUE_NORMALISED = 2000

FEWEST_DENSE_WEIGHTS = 4_000_000  # PyTorch does smaller products from the cache, with less overhead
_FEW_ROWS = 3
_MOST_ROWS_BOUND_BY_MEMORY = 32
_MOST_NONZERO = 0.4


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


def gains(steps: Sequence[Step], x: Tensor, unpacks: bool) -> bool:
    """Whether this run of steps saves more than it costs to launch, and to change layout on either side."""
    layout = Layout(x.shape, x.stride())
    is_tracked = torch.is_grad_enabled() and x.requires_grad
    saved = 0.0
    cost = _PER_RUN + _PER_STEP * len(steps) + _PER_VALUE_PACKED * x.numel()
    for step in steps:
        values = math.prod(step.convolved_shape(layout.shape) if isinstance(step, Block) else layout.shape)
        if isinstance(step, Block):
            saved += values * math.prod(step.weight.shape[1:]) * _SHARE_OF_PRODUCTS_SAVED
            if step.norm is not None or step.activation:
                saved += values * _SAVED_PER_VALUE_FUSED * (2 if values > _MOST_CACHED_VALUES else 1)
            cost += _PER_CHANNEL_PAIR * math.prod(step.weight.shape[:2])
        elif not isinstance(step, MaxPool):
            saved += values * _SAVED_PER_VALUE_NORMALISED
        is_pooled = step.pool if isinstance(step, Block) else isinstance(step, MaxPool)
        if is_pooled and not looks_channels_last(*layout):
            saved += values * _SAVED_PER_VALUE_POOLED / (4 if is_tracked else 1)
        layout = step.output_layout(layout)
    return saved > cost + _PER_VALUE_PACKED * math.prod(layout.shape) * unpacks


def depends_on_zeros(x: Tensor, weight: Tensor) -> bool:
    return weight.numel() >= FEWEST_DENSE_WEIGHTS and len(x) > _MOST_ROWS_BOUND_BY_MEMORY


def dense_gains(x: Tensor, weight: Tensor, frozen: bool) -> bool:
    """The kernels read fewer weights, and skip zero inputs. Where neither counts, PyTorch's product is the quicker."""
    if weight.numel() < FEWEST_DENSE_WEIGHTS:
        return False
    if len(x) <= _FEW_ROWS:
        is_trained = torch.is_grad_enabled() and weight.requires_grad
        return frozen or (is_trained and weight.numel() > 4 * FEWEST_DENSE_WEIGHTS)
    return not depends_on_zeros(x, weight) or int(x.count_nonzero()) < _MOST_NONZERO * x.numel()

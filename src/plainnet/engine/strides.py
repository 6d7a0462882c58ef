"""Work out the strides that PyTorch would have given a step's output."""

from collections.abc import Sequence
from typing import NamedTuple

from plainnet.engine.patterns import Block, MaxPool, ResponseNorm, Step


class Layout(NamedTuple):
    """Of a tensor (images, channels, height, width)."""

    shape: Sequence[int]
    strides: Sequence[int]


def dense(shape: Sequence[int], channels_last: bool) -> Layout:
    _, channels, height, width = shape
    inner = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    return Layout(shape, (channels * height * width, *inner))


def looks_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's guess, in which a tensor that could be either is channels-first."""
    least = strides[1]
    for axis in (1, 3, 2, 0):
        if not 0 < least <= strides[axis] or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def works_channels_last(step: Step, source: Layout) -> bool:
    by_weight = isinstance(step, Block) and looks_channels_last(step.weight.shape, step.weight.stride())
    return by_weight or looks_channels_last(*source)


def is_dense(layout: Layout) -> bool:
    return any(tuple(layout.strides) == dense(layout.shape, order).strides for order in (False, True))


def _copied(layout: Layout) -> Layout:
    """Where both orders are the same memory, a layer that copies its input returns it channels-first."""
    _, channels, height, width = layout.shape
    return dense(layout.shape, False) if channels == 1 or height * width == 1 else layout


def layout_after(step: Step, source: Layout) -> Layout:
    if isinstance(step, ResponseNorm):
        return dense(source.shape, looks_channels_last(*source))
    return _pooled(step, source) if isinstance(step, MaxPool) else _after_block(step, source)


def _pooled(pool: MaxPool, source: Layout) -> Layout:
    return dense((*source.shape[:2], *map(pool.side_after, source.shape[2:])), looks_channels_last(*source))


def _after_block(block: Block, source: Layout) -> Layout:
    layout = dense(block.convolved_shape(source.shape), works_channels_last(block, source))
    relu_copies = block.relu is not None and not block.relu.inplace
    if block.norm is not None or (relu_copies and not block.relu_follows_pool):
        layout = _copied(layout)
    if block.pool:
        layout = _pooled(MaxPool(2, 2, 0), layout)
    return _copied(layout) if relu_copies and block.relu_follows_pool else layout

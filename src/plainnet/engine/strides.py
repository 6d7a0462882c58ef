"""PyTorch's rules for the strides of a layer's output."""

from collections.abc import Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """Of a tensor (images, channels, height, width)."""

    shape: Sequence[int]
    strides: Sequence[int]


def contiguous(shape: Sequence[int], channels_last: bool) -> Layout:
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


def is_contiguous(layout: Layout) -> bool:
    return any(tuple(layout.strides) == contiguous(layout.shape, order).strides for order in (False, True))


def copied(layout: Layout) -> Layout:
    """Where both orders are the same memory, a layer that copies its input returns it channels-first."""
    _, channels, height, width = layout.shape
    return contiguous(layout.shape, False) if channels == 1 or height * width == 1 else layout

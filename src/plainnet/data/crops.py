"""Crops of images as they would be at another scale. Only the part that a crop shows is resampled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plainnet.runtime import send


class Window(NamedTuple):
    """The pixels that a crop draws on, and the square within them that it shows."""

    pixels: np.ndarray
    top: float
    left: float
    side: float


def find_window(image: np.ndarray, size: int, scale: int, place: Sequence[float]) -> Window:
    """For a crop of the image with a short side of `scale`. `place` runs from 0 to 1, down and across."""
    stored = min(image.shape[:2])
    step = stored / scale
    top, left = (
        int(at * (side * scale // stored - size + 1)) * step for at, side in zip(place, image.shape, strict=False)
    )
    margin = 0 if scale == stored else math.ceil(step)  # the reach of the bilinear filter
    row, column = (max(0, int(start) - margin) for start in (top, left))
    bottom, right = (math.ceil(start + size * step) + margin for start in (top, left))
    return Window(image[row:bottom, column:right], top - row, left - column, size * step)


def resampled(window: Window, size: int) -> Window:
    """By Pillow, which is the quickest way on a CPU."""
    pixels, top, left, side = window
    if side != size:
        box = left, top, min(left + side, pixels.shape[1]), min(top + side, pixels.shape[0])
        pixels = np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR, box))
    return Window(pixels, 0, 0, size)


class Windows(NamedTuple):
    pixels: Tensor
    """uint8 (images, side, side, 3), each in its top left corner."""
    squares: np.ndarray
    """(images, 5): top, left and side, and then the window's height and width."""


def stack(windows: Sequence[Window], device: torch.device) -> Windows:
    """In memory from which `device` can fetch them without the host's help."""
    side = max(max(window.pixels.shape[:2]) for window in windows)
    pixels = torch.empty(len(windows), side, side, 3, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for target, (own, *_) in zip(pixels.numpy(), windows, strict=True):
        target[: len(own), : own.shape[1]] = own
    return Windows(pixels, np.array([(*square, *own.shape[:2]) for own, *square in windows], np.float32))


def crops(windows: Windows, size: int, device: torch.device) -> Tensor:
    """Any resampling that is left is done for the whole batch, as two matrix products with Pillow's weights."""
    pixels = send(windows.pixels, device)
    if pixels.shape[1] == size:
        return pixels
    top, left, side, height, width = send(windows.squares, device).T[..., None, None]
    sources, targets = (torch.arange(count, device=device) + 0.5 for count in (pixels.shape[1], size))

    def weights(start: Tensor, length: Tensor) -> Tensor:  # (images, size, side)
        near = (1 - ((sources - start) * size / side - targets[:, None]).abs()).relu() * (sources < length)
        return near / near.sum(2, keepdim=True)

    rows = (weights(top, height) @ pixels.flatten(2).float()).unflatten(2, (-1, 3))
    return torch.einsum("nxs,nysc->nyxc", weights(left, width), rows).round().byte().contiguous()

"""Crops of images as they would be at another scale. Only the square that a crop shows, its window, is resampled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.runtime import send


def find_window(image: np.ndarray, size: int, scale: int, place: Sequence[float]) -> np.ndarray:
    """For a crop of the image with a short side of `scale`. `place` runs from 0 to 1, down and across."""
    side = round(size * min(image.shape[:2]) / scale)
    top, left = (int(at * (length - side + 1)) for at, length in zip(place, image.shape, strict=False))
    return image[top : top + side, left : left + side]


def resampled(window: np.ndarray, size: int) -> np.ndarray:
    """On a CPU. For dense uint8, channels last, PyTorch has Pillow's filter at six times its speed."""
    if len(window) == size:
        return window
    planes = torch.from_numpy(window.copy())[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)[0].numpy()


class Windows(NamedTuple):
    array: np.ndarray
    """uint8 (images, side, side, 3), each in its top left corner."""
    sides: np.ndarray
    pixels: Tensor
    """The same memory as `array`."""

    def put(self, index: int, window: np.ndarray) -> None:
        self.sides[index] = side = len(window)
        self.array[index, :side, :side] = window


def blank_windows(count: int, side: int, device: torch.device) -> Windows:
    """In memory from which `device` can fetch them without the host's help."""
    pixels = torch.empty(count, side, side, 3, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return Windows(pixels.numpy(), np.empty(count, np.float32), pixels)


def crops(windows: Windows, size: int, device: torch.device) -> Tensor:
    """Any resampling that is left is done for the whole batch, as two matrix products with the same filter."""
    pixels = send(windows.pixels, device)
    if pixels.shape[1] == size:
        return pixels
    sides = send(windows.sides, device)[:, None, None]
    sources, targets = (torch.arange(count, device=device) + 0.5 for count in (pixels.shape[1], size))
    near = (1 - (sources * size / sides - targets[:, None]).abs()).relu() * (sources < sides)
    weights = near / near.sum(2, keepdim=True)  # (images, size, side)
    rows = (weights @ pixels.flatten(2).float()).unflatten(2, (-1, 3))
    return torch.einsum("nxs,nysc->nyxc", weights, rows).round().byte().contiguous()

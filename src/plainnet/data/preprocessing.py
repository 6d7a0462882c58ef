"""The one path from an image to a network's input, for training and for every later use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plainnet.data.images import ImageSource, open_image
from plainnet.errors import PlainnetError

Pixels = Tensor | list[np.ndarray]
"""uint8 RGB images: one tensor (images, size, size, 3), or arrays that keep their own shapes."""

LARGEST_SCALE = 4096
_LONGEST_ASPECT = 8  # beyond this the ends are cut, or enlarging a thin strip could take any amount of memory


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: int
    """Side of the square that the network takes."""
    scales: tuple[int, int] | None = None
    """The range of short sides that training crops were cut from. None: images are stretched to the square, whole."""
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Of red, green and blue in 0..1."""

    def __post_init__(self) -> None:
        numbers = [*self.mean, *self.std]
        if not (len(self.mean) == len(self.std) == 3 and np.isfinite(numbers).all() and min(self.std) > 0):
            raise PlainnetError("mean and std must be three finite numbers each, and std positive.")
        if self.scales is not None and not self.size <= self.scales[0] <= self.scales[1] <= LARGEST_SCALE:
            raise PlainnetError(f"scale must run upwards, from at least {self.size} to at most {LARGEST_SCALE}.")

    @property
    def test_scale(self) -> int:
        return self.size if self.scales is None else sum(self.scales) // 2

    def rescale(self, source: ImageSource, scale: int) -> np.ndarray:
        """Decoded, with its short side (or both sides, if images are stretched) brought to `scale`. Bilinear."""
        if isinstance(source, np.ndarray) and (source.shape, source.dtype) == ((scale, scale, 3), np.uint8):
            return source
        image, shape = open_image(source), (scale, scale)
        if self.scales is not None:
            short = min(image.size)
            left, top = (max(0, side - _LONGEST_ASPECT * short) // 2 for side in image.size)
            image = image.crop((left, top, image.width - left, image.height - top)) if left or top else image
            shape = (scale * image.width // short, scale * image.height // short)
        return np.asarray(image.resize(shape, Image.Resampling.BILINEAR))

    def pixels(self, images: Sequence[ImageSource]) -> Tensor:
        """The central view of each image: uint8 (images, size, size, 3)."""
        store = np.empty((len(images), self.size, self.size, 3), np.uint8)
        for target, image in zip(store, images, strict=True):
            target[:] = centre(self.rescale(image, self.test_scale), self.size)
        return torch.from_numpy(store)

    def training_pixels(self, images: Sequence[ImageSource]) -> Pixels:
        """All of each image that training can reach."""
        return self.pixels(images) if self.scales is None else [self.rescale(image, self.scales[1]) for image in images]

    def normalise(self, pixels: Tensor) -> Tensor:
        """(images, height, width, 3) in 0..255 to float32 (images, 3, height, width), channels last in memory."""
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32, device=pixels.device) * 255
        return ((pixels - mean) / std).permute(0, 3, 1, 2)

    def fitted_to(self, pixels: Pixels, standardise: bool = True) -> Self:
        """With the mean of these training images, and their deviation or else the one that leaves pixels in 0..255."""
        mean, covariance = colour_moments(pixels)
        std = np.sqrt(covariance.diagonal().clip(255**-2)).round(6) if standardise else np.full(3, 1 / 255)
        return replace(self, mean=tuple(mean.round(6).tolist()), std=tuple(std.tolist()))


def centre(image: np.ndarray, side: int) -> np.ndarray:
    top, left = (round((length - side) / 2) for length in image.shape[:2])
    return image[top : top + side, left : left + side]


def colour_moments(pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the 3x3 covariance of all the pixels' red, green and blue, in 0..1."""
    count, total, products = 0, np.zeros(3), np.zeros((3, 3))
    for image in pixels.numpy() if isinstance(pixels, Tensor) else pixels:
        colours = image.reshape(-1, 3).T.astype(np.float64, order="C")
        count, total, products = count + colours.shape[1], total + colours.sum(1), products + colours @ colours.T
    mean = total / count / 255
    return mean, products / count / 255**2 - np.outer(mean, mean)

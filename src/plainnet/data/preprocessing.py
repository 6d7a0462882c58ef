"""The one path from an image to a network's input, for training and for every later use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plainnet.data.images import ImageSource, open_image
from plainnet.errors import PlainnetError


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: int
    """Side of the square that the network takes."""
    fit: Literal["stretch"] = "stretch"
    """How an image of another shape gets there. Stretching (bilinear) cuts nothing off."""
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Of red, green and blue in 0..1."""

    def __post_init__(self) -> None:
        if self.size < 1 or not (np.isfinite([*self.mean, *self.std]).all() and min(self.std) > 0):
            raise PlainnetError("size and std must be positive, and mean and std finite.")

    def pixels(self, images: Sequence[ImageSource]) -> Tensor:
        """Decoded and resized: uint8 (images, size, size, 3)."""
        store = np.empty((len(images), self.size, self.size, 3), np.uint8)
        for target, image in zip(store, images, strict=True):
            ready = isinstance(image, np.ndarray) and (image.shape, image.dtype) == (target.shape, target.dtype)
            target[:] = np.asarray(
                image if ready else open_image(image).resize(target.shape[:2], Image.Resampling.BILINEAR)
            )
        return torch.from_numpy(store)

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 (images, height, width, 3) to float32 (images, 3, height, width), channels last in memory."""
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32, device=pixels.device) * 255
        return ((pixels - mean) / std).permute(0, 3, 1, 2)

    def fitted_to(self, pixels: Tensor) -> Self:
        """With the mean and standard deviation of these training images."""
        levels = np.arange(256) / 255
        counts = np.zeros((3, 256))
        for chunk in pixels.split(1024):
            counts += [torch.bincount(chunk[..., channel].flatten(), minlength=256).numpy() for channel in range(3)]
        shares = counts / counts.sum(1, keepdims=True)
        mean = shares @ levels
        std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).clip(1 / 255)  # a channel may be constant
        return replace(self, mean=tuple(mean.round(6).tolist()), std=tuple(std.round(6).tolist()))

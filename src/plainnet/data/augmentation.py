"""An epoch of shuffled and augmented batches. It depends on the seed and the epoch's number alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plainnet.data.preprocessing import Preprocessing, centre, colour_moments


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Images are cropped, at a scale drawn for each. Where the whole image is the input, it is shifted instead."""

    shift: int
    """The most pixels that an image moves in each direction."""
    border: Literal["reflect", "black"]
    """What a shift uncovers."""
    mirror: Literal["never", "random", "alternate"]
    """`alternate` mirrors each image at random once, and then turns it over every epoch, so both sides are seen."""
    crop_from: Literal["whole", "central square"] = "whole"
    colour_noise: float = 0.0
    """The standard deviation of the alphas in AlexNet's colour noise."""
    zoom: float = 1.0
    """Above 1, crops are cut from images up to this much larger than at test time, and down to the crop's size."""

    def scales(self, preprocessing: Preprocessing) -> tuple[int, int] | None:
        """The short sides that crops are cut from."""
        if self.zoom == 1:
            return preprocessing.scales
        return preprocessing.size, round(self.zoom * preprocessing.test_scale)

    def stored_scale(self, preprocessing: Preprocessing) -> int:
        """The least that keeps all that training can reach."""
        return max(self.scales(preprocessing) or [preprocessing.size])


def colour_offsets(covariance: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """AlexNet, section 4.1: [p1, p2, p3] [a1 l1, a2 l2, a3 l3]^T for each row of `alphas`, the largest l first."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    eigenvectors *= np.sign(eigenvectors[abs(eigenvectors).argmax(0), range(3)])  # the same signs on every machine
    return (alphas * eigenvalues[::-1]) @ eigenvectors[:, ::-1].T


@dataclass(frozen=True)
class Batches:
    pixels: Sequence[np.ndarray]
    """uint8 RGB images at the augmentation's stored scale."""
    preprocessing: Preprocessing
    augmentation: Augmentation
    batch_size: int
    seed: int

    def __len__(self) -> int:
        """Batches are made as equal as they can be, so none is left with a single image."""
        return max(1, min(math.ceil(len(self.pixels) / self.batch_size), len(self.pixels) // 2))

    @cached_property
    def _colour_covariance(self) -> np.ndarray:
        return colour_moments(self.pixels)[1]

    def epoch(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every image once: (images, size, size, 3) in 0..255, and the rows that they came from."""
        augmentation, count, random = self.augmentation, len(self.pixels), np.random.default_rng([self.seed, 1, epoch])
        order = random.permutation(count)
        shifts = random.integers(-augmentation.shift, augmentation.shift, (count, 2), endpoint=True)
        if augmentation.mirror == "alternate":
            mirrored = (np.random.default_rng([self.seed, 2]).integers(2, size=count) + epoch) % 2 == 1
        else:
            mirrored = (random.integers(2, size=count) == 1) & (augmentation.mirror == "random")
        for rows in np.array_split(order, len(self)):
            if (scales := augmentation.scales(self.preprocessing)) is None:
                whole = torch.from_numpy(np.stack([self.pixels[row] for row in rows]))
                batch = _shift(whole, shifts[rows], mirrored[rows], augmentation.border)
            else:
                crops = [self._crop(self.pixels[row], scales, random)[:, :: -1 if mirrored[row] else 1] for row in rows]
                batch = torch.from_numpy(np.stack(crops))
            if augmentation.colour_noise:
                alphas = random.normal(0, augmentation.colour_noise, (len(rows), 3))
                batch = (
                    batch
                    + torch.from_numpy(255 * colour_offsets(self._colour_covariance, alphas)).float()[:, None, None]
                )
            yield batch, torch.from_numpy(rows)

    def _crop(self, image: np.ndarray, scales: tuple[int, int], random: np.random.Generator) -> np.ndarray:
        """A random crop of the image as it would be with a random short side. Only the crop is resampled."""
        size, stored = self.preprocessing.size, min(image.shape[:2])
        scale = int(random.integers(*scales, endpoint=True))
        image = centre(image, stored) if self.augmentation.crop_from == "central square" else image
        top, left = (int(random.integers(side * scale // stored - size, endpoint=True)) for side in image.shape[:2])
        if scale == stored:
            return image[top : top + size, left : left + size]
        box = (
            left * stored / scale,
            top * stored / scale,
            (left + size) * stored / scale,
            (top + size) * stored / scale,
        )
        return np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR, box))


def _shift(pixels: Tensor, shifts: np.ndarray, mirrored: np.ndarray, border: str) -> Tensor:
    """Shift and mirror in one gather."""
    count, height, width, _ = pixels.shape
    down = np.arange(height) + shifts[:, :1]  # (images, height): the source of each output row
    across = np.where(mirrored[:, None], np.arange(width)[::-1], np.arange(width)) + shifts[:, 1:]
    inside_down, inside_across = _reflect(down, height), _reflect(across, width)
    index = (np.arange(count)[:, None, None] * height + inside_down[:, :, None]) * width + inside_across[:, None, :]
    moved = pixels.view(-1, 3).index_select(0, torch.from_numpy(index).flatten()).view(count, height, width, 3)
    if border == "black":
        moved *= torch.from_numpy((down == inside_down)[:, :, None, None] & (across == inside_across)[:, None, :, None])
    return moved


def _reflect(positions: np.ndarray, size: int) -> np.ndarray:
    return size - 1 - abs(size - 1 - abs(positions))

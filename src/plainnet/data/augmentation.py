"""An epoch of shuffled, shifted and mirrored batches. It depends on the seed and the epoch's number alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    shift: int
    """The most pixels that an image moves in each direction."""
    border: Literal["reflect", "black"]
    """What a shift uncovers."""
    mirror: Literal["never", "random", "alternate"]
    """`alternate` mirrors each image at random once, and then turns it over every epoch, so both sides are seen."""


def batch_count(images: int, batch_size: int) -> int:
    """Batches are made as equal as they can be, so none is left with a single image."""
    return max(1, min(math.ceil(images / batch_size), images // 2))


def epoch_batches(
    pixels: Tensor, labels: Tensor, augmentation: Augmentation, batch_size: int, seed: int, epoch: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Every image once, as uint8 (images, height, width, 3) with its label."""
    count, random = len(pixels), np.random.default_rng([seed, 1, epoch])
    order = random.permutation(count)
    shifts = random.integers(-augmentation.shift, augmentation.shift, (count, 2), endpoint=True)
    if augmentation.mirror == "alternate":
        mirrored = (np.random.default_rng([seed, 2]).integers(2, size=count) + epoch) % 2 == 1
    else:
        mirrored = (random.integers(2, size=count) == 1) & (augmentation.mirror == "random")
    for rows in np.array_split(order, batch_count(count, batch_size)):
        yield _move(pixels, rows, shifts[rows], mirrored[rows], augmentation.border), labels[torch.from_numpy(rows)]


def _move(pixels: Tensor, rows: np.ndarray, shifts: np.ndarray, mirrored: np.ndarray, border: str) -> Tensor:
    """Select, shift and mirror in one gather."""
    _, height, width, _ = pixels.shape
    down = np.arange(height) + shifts[:, :1]  # (images, height): the source of each output row
    across = np.where(mirrored[:, None], np.arange(width)[::-1], np.arange(width)) + shifts[:, 1:]
    inside_down, inside_across = _reflect(down, height), _reflect(across, width)
    index = (rows[:, None, None] * height + inside_down[:, :, None]) * width + inside_across[:, None, :]
    moved = pixels.view(-1, 3).index_select(0, torch.from_numpy(index).flatten()).view(len(rows), height, width, 3)
    if border == "black":
        moved *= torch.from_numpy((down == inside_down)[:, :, None, None] & (across == inside_across)[:, None, :, None])
    return moved


def _reflect(positions: np.ndarray, size: int) -> np.ndarray:
    return size - 1 - abs(size - 1 - abs(positions))

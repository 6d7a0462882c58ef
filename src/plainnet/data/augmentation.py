"""How training images are changed. Each change acts on a whole batch, on the device that holds it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from plainnet.data.preprocessing import Preprocessing
from plainnet.errors import PlainnetError
from plainnet.runtime import send


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Images are cropped, at a scale drawn for each. Where the whole image is the input, it is shifted instead."""

    shift: int
    """The most pixels that an image moves in each direction."""
    border: Literal["reflect", "black"]
    """What a shift uncovers."""
    mirror: Literal["never", "random", "alternate"]
    """`alternate` mirrors each image at random once, and then turns it over every epoch, so both sides are seen."""
    vertical_flip: bool = False
    turns: bool = False
    """Whether images are turned by right angles."""
    crop_from: Literal["whole", "central square"] = "whole"
    colour_noise: float = 0.0
    """The standard deviation of the alphas in AlexNet's colour noise."""
    colour_jitter: float = 0.0
    """The most that saturation and contrast change, as shares, and brightness, in deviations of the pixels."""
    cutout: int = 0
    """The side of a square in each image that is painted in the mean colour (DeVries and Taylor, 2017)."""
    zoom: float = 1.0
    """Above 1, crops are cut from images up to this much larger than at test time, and down to the crop's size."""

    def check(self, size: int) -> None:
        for name in ("shift", "cutout"):
            if not isinstance(value := getattr(self, name), int) or not 0 <= value < size:
                raise PlainnetError(f"{name} must be a whole number of pixels from 0 to {size - 1}, not {value}.")
        for name in ("colour_noise", "colour_jitter"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise PlainnetError(f"{name} must be from 0 to 1, not {value}.")

    def scales(self, preprocessing: Preprocessing) -> tuple[int, int] | None:
        """The short sides that crops are cut from."""
        if self.zoom == 1:
            return preprocessing.scales
        return preprocessing.size, round(self.zoom * preprocessing.test_scale)

    def stored_scale(self, preprocessing: Preprocessing) -> int:
        """The least that keeps all that training can reach."""
        return max(self.scales(preprocessing) or [preprocessing.size])


def shift(pixels: Tensor, shifts: np.ndarray, mirrored: np.ndarray, border: str) -> Tensor:
    """Shift and mirror (images, side, side, 3) in one gather."""
    count, side, _, _ = pixels.shape
    places = np.arange(side)
    # (2, images, side): the source of each output row, and of each column
    sources = np.stack([places + shifts[:, :1], np.where(mirrored[:, None], places[::-1], places) + shifts[:, 1:]])
    reflected = side - 1 - abs(side - 1 - abs(sources))
    down, across = send(reflected, pixels.device)
    rows = torch.arange(count, device=pixels.device)[:, None] * side + down
    index = rows[:, :, None] * side + across[:, None]
    moved = pixels.view(-1, 3).index_select(0, index.flatten()).view(pixels.shape)
    return moved.mul_(_where_both(sources == reflected, pixels.device)) if border == "black" else moved


def mirror(pixels: Tensor, mirrored: np.ndarray) -> Tensor:
    rows = send(np.flatnonzero(mirrored), pixels.device)
    planes = pixels.index_select(0, rows).permute(0, 3, 1, 2)  # the layout for which PyTorch has a vector flip
    return pixels.index_copy_(0, rows, planes.flip(3).permute(0, 2, 3, 1))


def reorient(pixels: Tensor, flipped: np.ndarray, turns: np.ndarray) -> Tensor:
    """Flip some upside down, and turn each by so many right angles, in place."""
    ways = 4 * flipped + turns
    for way in np.unique(ways[ways > 0]).tolist():
        rows = send(np.flatnonzero(ways == way), pixels.device)
        some = pixels.index_select(0, rows)
        pixels.index_copy_(0, rows, (some.flip(1) if way >= 4 else some).rot90(way % 4, (1, 2)))
    return pixels


def colour_offsets(covariance: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """AlexNet, section 4.1: [p1, p2, p3] [a1 l1, a2 l2, a3 l3]^T for each row of `alphas`, the largest l first."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    eigenvectors *= np.sign(eigenvectors[abs(eigenvectors).argmax(0), range(3)])  # the same signs on every machine
    return (alphas * eigenvalues[::-1]) @ eigenvectors[:, ::-1].T


def add_colours(pixels: Tensor, offsets: np.ndarray) -> Tensor:
    """Add (images, 3) to every pixel, in place. The offsets are laid out along a row, to make long vectors."""
    along_a_row = send(np.tile(offsets, pixels.shape[2]).astype(np.float32), pixels.device)
    return pixels.flatten(2).add_(along_a_row[:, None]).view(pixels.shape)


def jitter(pixels: Tensor, changes: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """`changes` is (images, 3): to saturation, contrast and brightness, about the training set's mean colour."""
    (saturation, contrast, brightness) = changes.T[..., None]
    mean = 255 * np.array(preprocessing.mean)
    mixes = (np.eye(3) + saturation[..., None] * (np.eye(3) - 1 / 3)) * (1 + contrast[..., None])
    mixed = pixels.float().flatten(1, 2) @ send(mixes.astype(np.float32), pixels.device)
    return add_colours(mixed.view(pixels.shape), mean - mean @ mixes + brightness * 255 * np.mean(preprocessing.std))


def cut_out(pixels: Tensor, corners: np.ndarray, side: int, colour: tuple[float, ...]) -> Tensor:
    """Paint a square of each image. `corners` is (images, 2), and `colour` is in 0..1."""
    beyond = np.arange(pixels.shape[1]) - corners.T[..., None]
    paint = send(255 * np.array(colour, np.float32), pixels.device)
    return torch.where(_where_both((beyond >= 0) & (beyond < side), pixels.device), paint, pixels)


def _where_both(rows_and_columns: np.ndarray, device: torch.device) -> Tensor:
    """From (2, images, side) to a mask of (images, side, side, 1)."""
    rows, columns = send(rows_and_columns, device)
    return rows[:, :, None, None] & columns[:, None, :, None]

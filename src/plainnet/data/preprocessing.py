"""The one path from an image to a network's input, for training and for every later use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from plainnet.data.images import ImageSource, open_image
from plainnet.data.reading import Reading
from plainnet.errors import PlainnetError
from plainnet.runtime import send

LARGEST_SCALE = 4096
_LONGEST_ASPECT = 8  # beyond this the ends are cut, or enlarging a thin strip could take any amount of memory
_LONGEST_PHOTO = 1.8  # a little over 16:9
_FEWEST_IMAGES_MEASURED = 2048
_FEWEST_PIXELS_MEASURED = 1 << 26
_PADDING = (128, 128, 128)
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: int
    """Side of the square that the network takes."""
    scales: tuple[int, int] | None = None
    """The range of short sides that training crops were cut from. None: the whole image is fitted to the square."""
    pad: bool = False
    """Whether a whole image keeps its shape, between grey bars. Otherwise it is stretched."""
    levels: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Black and white for images of more than 8 bits."""
    clips: bool = False
    """Whether the levels are a window that the user chose, so that any number of values may lie outside them."""
    channels: tuple[int, ...] | None = None
    """The bands to take from images that have others than RGB."""
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Of red, green and blue in 0..1."""

    def __post_init__(self) -> None:
        if not 1 <= self.size <= LARGEST_SCALE:
            raise PlainnetError(f"size must be from 1 to {LARGEST_SCALE}, not {self.size}.")
        numbers = [*self.mean, *self.std]
        if not (len(self.mean) == len(self.std) == 3 and (np.abs(numbers) < 1e6).all() and min(self.std) > 1e-6):
            raise PlainnetError("mean and std must be three finite numbers each, and std positive: from 1e-6 to 1e6.")
        if self.scales is not None and not self.size <= self.scales[0] <= self.scales[1] <= LARGEST_SCALE:
            raise PlainnetError(f"scale must run upwards, from at least {self.size} to at most {LARGEST_SCALE}.")
        Reading(channels=self.channels)
        if not all(-np.inf < black < white < np.inf for black, white in self.levels.values()):
            raise PlainnetError("levels must be finite, with black below white.")

    @property
    def fit(self) -> str:
        return "crop" if self.scales else "pad" if self.pad else "stretch"

    @property
    def test_scale(self) -> int:
        return self.size if self.scales is None else sum(self.scales) // 2

    def describe(self) -> str:
        crop = f"short side {self.test_scale}, central {self.size} px"
        fit = {"crop": crop, "pad": f"padded to {self.size} px", "stretch": f"stretched to {self.size} px"}[self.fit]
        levels = (
            f"; {kind} values {low:g} to {high:g} span black to white" for kind, (low, high) in self.levels.items()
        )
        return fit + "".join(levels) + (f"; bands {', '.join(map(str, self.channels))}" if self.channels else "")

    def read_as(self, reading: Reading) -> Self:
        """With any levels and channels that the user has given."""
        own = replace(self, channels=reading.channels or self.channels)
        if reading.levels is None:
            return own
        return replace(
            own, levels=dict.fromkeys(("integer", "float"), (reading.levels[0], reading.levels[1])), clips=True
        )

    def open(self, source: ImageSource, scale: int) -> Image.Image:
        return open_image(source, self.levels, scale, self.channels, self.clips)

    def rescale(self, source: ImageSource, scale: int) -> np.ndarray:
        """Decoded and bilinearly resized: its short side to `scale` for a crop, else all of it to that square."""
        if isinstance(source, np.ndarray) and (source.shape, source.dtype) == ((scale, scale, 3), np.uint8):
            return source
        image = self.open(source, scale)
        (width, height) = image.size
        box = None
        shape = (scale, scale)
        if self.fit == "crop":
            short = min(image.size)
            left, top = (max(0, side - _LONGEST_ASPECT * short) // 2 for side in image.size)
            box = (left, top, width - left, height - top)
            shape = (scale * (width - 2 * left) // short, scale * (height - 2 * top) // short)
        elif self.fit == "pad":
            shape = (max(1, round(scale * width / max(image.size))), max(1, round(scale * height / max(image.size))))
        image = image.resize(shape, Image.Resampling.BILINEAR, box)
        if self.fit == "pad":
            inner = image
            image = Image.new("RGB", (scale, scale), _PADDING)
            image.paste(inner, ((scale - shape[0]) // 2, (scale - shape[1]) // 2))
        return np.asarray(image)

    def rescaled_bytes(self, sizes: np.ndarray, scale: int) -> float:
        """The mean size of what `rescale` gives, for images of these widths and heights."""
        aspects = (sizes.max(1) / sizes.min(1)).clip(max=_LONGEST_ASPECT if self.fit == "crop" else 1)
        return 3 * scale**2 * float(aspects.mean())

    def view(self, source: ImageSource) -> np.ndarray:
        """What the network sees of an image outside training: uint8 (size, size, 3)."""
        return centre(self.rescale(source, self.test_scale), self.size)

    def pixels(self, images: Iterable[ImageSource]) -> Tensor:
        """The views of several images: uint8 (images, size, size, 3)."""
        return torch.from_numpy(np.stack([self.view(image) for image in images]))

    def normalise(self, pixels: Tensor, in_place: bool = False) -> Tensor:
        """(images, height, width, 3) in 0..255 to float32 (images, 3, height, width), channels last in memory."""
        along_a_row = np.tile(np.array([self.mean, self.std], np.float32), pixels.shape[2])  # for long vectors
        mean, std = send(along_a_row * 255, pixels.device)
        rows = pixels.to(torch.float32, copy=not in_place, memory_format=torch.contiguous_format).flatten(2)
        return rows.sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)

    def fitted_to(self, images: Sequence[np.ndarray], standardise: bool = True) -> Self:
        """With the mean of these training images, and their deviation or else the one that leaves pixels in 0..255."""
        mean, covariance = colour_moments(images)
        std = np.sqrt(covariance.diagonal().clip(255**-2)).round(6) if standardise else np.full(3, 1 / 255)
        return replace(self, mean=tuple(mean.round(6).tolist()), std=tuple(std.tolist()))


def from_rgb(images: Tensor, net: nn.Module) -> Tensor:
    """Normalised RGB images, made grey if the network takes one channel."""
    first = next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)
    channels = 3 if first is None else first.weight.shape[1] * first.groups
    if channels not in (1, 3):
        raise PlainnetError(f"Images are grey or RGB, but the network takes {channels} channels. Call it on tensors.")
    return images if channels == 3 else (images.permute(0, 2, 3, 1) @ images.new_tensor(LUMA)).unsqueeze(1)


def choose_fit(sizes: np.ndarray, may_crop: bool) -> str:
    """From the widths and heights of the training images. The odd twentieth at either end has no say."""
    narrowest, widest = np.quantile(sizes[:, 0] / sizes[:, 1], (0.05, 0.95))
    if widest < 1.1 * narrowest:  # one shape, as from an instrument: all are distorted alike, and nothing is lost
        return "stretch"
    if max(widest, 1 / narrowest) > _LONGEST_PHOTO:
        return "pad"
    return "crop" if may_crop else "stretch"


def are_photos(sizes: np.ndarray) -> bool:
    """Whether their shapes vary as photos' do, and not as an instrument's."""
    return choose_fit(sizes, may_crop=True) == "crop"


def centre(image: np.ndarray, side: int) -> np.ndarray:
    top, left = (round((length - side) / 2) for length in image.shape[:2])
    return image[top : top + side, left : left + side]


def colour_moments(images: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the 3x3 covariance of red, green and blue in 0..1. A large set is sampled evenly."""
    enough = max(_FEWEST_IMAGES_MEASURED, _FEWEST_PIXELS_MEASURED // min(images[0].shape[:2]) ** 2)
    count = 0
    total = np.zeros(3)
    products = np.zeros((3, 3))
    for row in range(0, len(images), max(1, len(images) // enough)):
        colours = images[row].reshape(-1, 3).T.astype(np.float64, order="C")
        count = count + colours.shape[1]
        total = total + colours.sum(1)
        products = products + colours @ colours.T
    mean = total / count / 255
    return mean, products / count / 255**2 - np.outer(mean, mean)

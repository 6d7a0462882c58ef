"""Images with more than 8 bits a sample or other bands than RGB, and the rule that brings them to 8-bit colour."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from plainnet.errors import PlainnetError

Levels = Mapping[str, tuple[float, float]]
"""The values that become black and white, for "integer" images and for "float" ones."""
Channels = tuple[int, ...] | None
"""The bands that become grey, or red, green and blue, numbered from 1."""

MOST_PIXELS = 250_000_000
_MOST_SATURATED = 0.01
_SAMPLES_AT_ONCE = 1 << 22
_PIXELS_FOR_EACH_OUTLIER = 100_000
_FEWEST_PIXELS_WITH_OUTLIERS = 16
_USUAL_NO_DATA = (-9999, -32767, -32768)
_HUGE = 1e30  # float rasters mark missing values with about the largest float

for _library in ("imagecodecs", "tifffile"):  # they log harmless oddities, and raise on real damage
    logging.getLogger(_library).addHandler(logging.NullHandler())


class Span(NamedTuple):
    """The least and greatest value in an image, but for missing values and a few outliers."""

    kind: str
    low: float
    high: float


def levels_for(spans: Iterable[Span]) -> dict[str, tuple[float, float]]:
    """One rule for a whole set, so that its images stay comparable."""
    extremes: dict[str, tuple[float, float]] = {}
    images = 0
    for kind, low, high in spans:
        images += 1
        least, greatest = extremes.get(kind, (low, high))
        extremes[kind] = min(least, low), max(greatest, high)
    levels = {}
    for kind, (low, high) in extremes.items():
        black, white = _usual_range(Span(kind, low, high))
        # Temperatures in kelvin would be left with a few greys. One image by itself may just be plain.
        is_narrow = images > 1 and 0 < high - low < (white - black) / 8
        levels[kind] = (low - (high - low) / 4, high + (high - low) / 4) if is_narrow else (black, white)
    return levels


def _usual_range(span: Span) -> tuple[float, float]:
    """The tightest range that a sensor or a program would use for these values: 0..4095 for 12 bits in 16."""
    black = -(2.0 ** math.ceil(math.log2(-span.low))) if span.low < 0 else 0.0
    if span.kind == "integer" and span.high < -black:  # signed
        return black, -black - 1
    if span.kind == "integer" or span.high > 128:
        return black, 4.0 ** max(1, math.ceil(math.log2(max(span.high, 0) + 1) / 2)) - 1
    return black, 1.0 if span.high <= 0 or 1 / 16 < span.high <= 1 else 2.0 ** math.ceil(math.log2(span.high))


@dataclass(frozen=True)
class DeepImage:
    samples: np.ndarray
    """(height, width, channels), with any opacity last."""
    mode: str
    """Pillow's name for the channels."""
    info: dict[str, Any] = field(default_factory=dict)
    """Pillow's record of the orientation and the colour profile, with any `patient` and `unused_planes`."""
    inverted: bool = False
    no_data: float = math.nan

    @property
    def _colours(self) -> int:
        return len(self.mode.rstrip("Aa"))

    @property
    def _outliers(self) -> int:
        """How many samples at either end may be hot or dead."""
        pixels = math.prod(self.samples.shape[:2])
        return self._colours * max(1, pixels // _PIXELS_FOR_EACH_OUTLIER) * (pixels >= _FEWEST_PIXELS_WITH_OUTLIERS)

    def _is_missing(self, values: np.ndarray) -> np.ndarray:
        missing = values == self.no_data
        if values.dtype.kind == "f":
            missing |= ~(abs(values) < np.float32(_HUGE))
        if values.dtype.kind != "u" and not values.min() > max(_USUAL_NO_DATA):
            is_marked = np.isin(values, _USUAL_NO_DATA)
            if not (values[~is_marked & ~missing] < max(_USUAL_NO_DATA) / 2).any():  # else it is a measurement too
                missing |= is_marked
        return missing

    @cached_property
    def span(self) -> Span:
        values = self.samples[..., : self._colours]
        kind = "float" if values.dtype.kind == "f" else "integer"
        if not (values := values[~self._is_missing(values)]).size:
            return Span(kind, 0.0, 0.0)
        cut = min(self._outliers, (len(values) - 1) // 2)
        values.partition(cut)
        low = float(values[cut])
        values.partition(-1 - cut)
        return Span(kind, low, float(values[-1 - cut]))

    def scaled(self, black: float, white: float, clips: bool = False) -> Image.Image:
        """In 8 bits, with missing values black. Unless it `clips`, only a few others may lie outside the range."""
        opaque = 1 if self.samples.dtype.kind == "f" else np.iinfo(self.samples.dtype).max
        scaled = np.empty(self.samples.shape, np.uint8)
        saturated = 0
        rows = max(1, _SAMPLES_AT_ONCE // self.samples[0].size)
        for top in range(0, len(scaled), rows):
            strip = self.samples[top : top + rows].astype(np.float64)
            colours = strip[..., : self._colours]
            opacity = strip[..., self._colours :]
            colours[self._is_missing(self.samples[top : top + rows, :, : self._colours])] = np.nan
            saturated += int(np.count_nonzero((colours < black) | (colours > white)))
            colours[:] = (white - colours if self.inverted else colours - black) / (white - black)
            opacity /= opaque
            scaled[top : top + rows] = (np.nan_to_num(strip).clip(0, 1) * 255).round()
        if not clips and saturated > max(2 * self._outliers, _MOST_SATURATED * scaled.size):
            raise PlainnetError(
                f"its values run from {self.span.low:g} to {self.span.high:g}, "
                f"and the model takes {black:g} to {white:g}. Bring it to that range"
            )
        image = Image.frombuffer(self.mode, (len(scaled[0]), len(scaled)), scaled, "raw", self.mode, 0, 1)
        image = image.convert(self.mode.upper())  # undoes premultiplied opacity
        image.info.update(self.info)
        return image


def from_samples(samples: np.ndarray, channels: Channels = None, info: Mapping[Any, Any] | None = None) -> DeepImage:
    """Grey or RGB, with or without opacity, unless `channels` says otherwise."""
    samples = np.atleast_3d(samples)
    kept = {key: info[key] for key in ("exif", "icc_profile") if info and key in info}
    if channels or samples.shape[2] > 4:
        return DeepImage(*choose_bands(samples, channels), kept)
    return DeepImage(samples, ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1], kept)


def choose_bands(samples: np.ndarray, channels: Channels) -> tuple[np.ndarray, str]:
    """Grey or RGB samples, and which of the two. Two bands become red and green."""
    count = samples.shape[2]
    if channels is None and count > 3:
        raise PlainnetError(f"it has {count} bands. Say which are red, green and blue, as in --channels 1,2,3")
    if channels and max(channels) > count:
        raise PlainnetError(f"it has no band {max(channels)} for --channels, only {count}")
    samples = samples[..., [channel - 1 for channel in channels]] if channels else samples
    if samples.shape[2] == 2:
        samples = np.dstack([samples, np.full_like(samples[..., 0], np.nan if samples.dtype.kind == "f" else 0)])
    return samples, "L" if samples.shape[2] == 1 else "RGB"

"""Images with more than 8 bits a sample, and the rule that brings them to 8."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from plainnet.errors import PlainnetError

Levels = Mapping[str, tuple[float, float]]
"""The values that become black and white, for "integer" images and for "float" ones."""

MOST_PIXELS = 250_000_000
_MOST_SATURATED = 0.01
_SAMPLES_AT_ONCE = 1 << 22
_MIN_IS_WHITE = 0
_MIN_IS_BLACK = 1
_RGB = 2
_CMYK = 5
_PREMULTIPLIED = 1

for _library in ("imagecodecs", "tifffile"):  # they log harmless oddities, and raise on real damage
    logging.getLogger(_library).addHandler(logging.NullHandler())


class Span(NamedTuple):
    """The least and greatest value in an image."""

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
    """Pillow's record of the orientation and the colour profile."""
    inverted: bool = False

    @property
    def _colours(self) -> int:
        return len(self.mode.rstrip("Aa"))

    @cached_property
    def span(self) -> Span:
        values = self.samples[..., : self._colours]
        if values.dtype.kind != "f":
            return Span("integer", float(values.min()), float(values.max()))
        finite = np.isfinite(values)
        if not finite.any():
            return Span("float", 0.0, 0.0)
        low = values.min(where=finite, initial=np.inf)
        high = values.max(where=finite, initial=-np.inf)
        return Span("float", float(low), float(high))

    def scaled(self, black: float, white: float) -> Image.Image:
        """In 8 bits. A few hot pixels may lie outside the range, and saturate."""
        opaque = 1 if self.samples.dtype.kind == "f" else np.iinfo(self.samples.dtype).max
        scaled = np.empty(self.samples.shape, np.uint8)
        saturated = 0
        rows = max(1, _SAMPLES_AT_ONCE // self.samples[0].size)
        for top in range(0, len(scaled), rows):
            strip = self.samples[top : top + rows].astype(np.float64)
            colours = strip[..., : self._colours]
            opacity = strip[..., self._colours :]
            saturated += int(np.count_nonzero((colours < black) | (colours > white)))
            colours[:] = (white - colours if self.inverted else colours - black) / (white - black)
            opacity /= opaque
            scaled[top : top + rows] = (np.nan_to_num(strip).clip(0, 1) * 255).round()
        if saturated > _MOST_SATURATED * scaled.size:
            raise PlainnetError(
                f"its values run from {self.span.low:g} to {self.span.high:g}, "
                f"and the model takes {black:g} to {white:g}. Bring it to that range"
            )
        image = Image.frombuffer(self.mode, (len(scaled[0]), len(scaled)), scaled, "raw", self.mode, 0, 1)
        image = image.convert(self.mode.upper())  # undoes premultiplied opacity
        image.info.update(self.info)
        return image


def from_samples(samples: np.ndarray, info: Mapping[Any, Any] | None = None) -> DeepImage:
    """Grey or RGB, with or without opacity."""
    samples = np.atleast_3d(samples)
    kept = {key: info[key] for key in ("exif", "icc_profile") if info and key in info}
    return DeepImage(samples, ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1], kept)


def read_deep_png(file: IO[bytes], info: Mapping[Any, Any]) -> DeepImage:
    """Pillow would keep only the upper 8 bits of each colour."""
    import imagecodecs

    file.seek(0)
    return from_samples(imagecodecs.png_decode(file.read()), info)


def read_deep_tiff(file: IO[bytes]) -> DeepImage | None:
    """The first page, unless it has 8 bits or fewer."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if np.max(page.bitspersample) <= 8:
            return None
        if page.imagewidth * page.imagelength > MOST_PIXELS:
            raise Image.DecompressionBombError
        mode = {_MIN_IS_WHITE: "L", _MIN_IS_BLACK: "L", _RGB: "RGB", _CMYK: "CMYK"}.get(page.photometric, "")
        if mode in ("L", "RGB") and len(page.extrasamples) == 1 and page.extrasamples[0]:
            mode += "a" if page.extrasamples[0] == _PREMULTIPLIED else "A"
        elif mode == "L" and page.samplesperpixel == 3:  # three channels, saved without saying what they are
            mode = "RGB"
        if len(mode) != page.samplesperpixel or page.imagedepth > 1 or page.dtype is None or page.dtype.kind == "c":
            raise PlainnetError(f"its samples, shaped {page.shape}, are not one grey, RGB or CMYK picture")
        samples = page.asarray(maxworkers=1)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return DeepImage(
            np.atleast_3d(np.moveaxis(samples, 0, -1) if page.axes == "SYX" else samples),
            mode,
            {"exif": exif.tobytes(), "icc_profile": page.iccprofile},
            inverted=page.photometric == _MIN_IS_WHITE,
        )

"""The one decoder: any image to upright 8-bit sRGB."""

import io
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from plainnet.errors import PlainnetError

# Not all of Pillow's formats: some of the others hand the file to an outside program.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif"),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in _FORMATS.values() for suffix in suffixes)


class Encoded(NamedTuple):
    """An image file that is held in memory."""

    name: str
    content: bytes


ImageSource = str | os.PathLike[str] | Encoded | Image.Image | np.ndarray


def read_image(source: ImageSource) -> np.ndarray:
    """A file, PIL image or array as a uint8 array (height, width, 3): upright, sRGB, transparency on white."""
    return np.array(open_image(source))


def open_image(source: ImageSource) -> Image.Image:
    if isinstance(source, np.ndarray):
        return _to_srgb(_from_array(source))
    if isinstance(source, Image.Image):
        return _to_srgb(ImageOps.exif_transpose(source))
    if not isinstance(source, str | os.PathLike | Encoded):
        raise PlainnetError(f"An image must be a path, a PIL image or a NumPy array, not a {type(source).__name__}.")
    name, file = (source.name, io.BytesIO(source.content)) if isinstance(source, Encoded) else (source, Path(source))
    try:
        with Image.open(file, formats=_formats()) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_srgb(image)
    except Image.UnidentifiedImageError:
        raise PlainnetError(f"{name} is not an image in a known format ({', '.join(_FORMATS)}).") from None
    except Exception as error:  # Pillow's decoders raise almost any type on damaged data
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise PlainnetError(f"Cannot read the image {name}: {reason}.") from error


@cache
def _formats() -> tuple[str, ...]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    return tuple(_FORMATS)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise PlainnetError(f"An image array must be (height, width) or (height, width, 1, 3 or 4), not {array.shape}.")
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        found = f"{array.dtype} from {array.min()} to {array.max()}"
        raise PlainnetError(f"An image array must hold uint8, or floats from 0 to 1, not {found}.")
    return Image.fromarray(array)


def _to_srgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8)).convert("RGB")
    if image.mode in ("I", "F"):
        raise PlainnetError("32-bit pixels have no fixed range. Save the image with 8 or 16 bits.")
    profile = image.info.get("icc_profile")
    opacity = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and profile[16:20].strip() == image.mode.encode():  # the colour space in the profile's header
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    return image if opacity is None else Image.composite(image, Image.new("RGB", image.size, "white"), opacity)

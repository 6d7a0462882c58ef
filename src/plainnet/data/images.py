"""The one decoder: any image to upright 8-bit sRGB."""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import PIL
from PIL import Image, ImageOps
from torch import Tensor

from plainnet.data import scientific
from plainnet.data.deep import MOST_PIXELS, Channels, DeepImage, Levels, from_samples, levels_for
from plainnet.data.srgb import to_srgb
from plainnet.errors import PlainnetError, UnknownLevelsError, UnreadableImageError
from plainnet.files import user_path
from plainnet.parallel import shared

DECODING = (PIL.__version__, 3)
"""Caches are named after it, so raise the number whenever a file decodes to other pixels."""
# Not all of Pillow's formats: some of the others hand the file to an outside program.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif"),
}
_OTHER_FORMATS = {"JPEG 2000": (".jp2", ".j2k", ".jpx"), "JPEG XL": (".jxl",), "DICOM": (".dcm", ".dicom")}
# Pictures too, so they are reported as skipped and not passed over in silence.
_FOREIGN_SUFFIXES = (".arw", ".cr2", ".cr3", ".czi", ".exr", ".nd2", ".psd", ".svg")
_RAW_SUFFIXES = (".dng", ".nef")  # TIFF files whose first page is only a thumbnail
IMAGE_SUFFIXES = (*chain(*_FORMATS.values(), *_OTHER_FORMATS.values()), *_FOREIGN_SUFFIXES, *_RAW_SUFFIXES)
_UNREAD = "its content is not one that the decoder knows"
_PNG_DEPTH = 24


class Encoded(NamedTuple):
    """An image file that is held in memory, or inside a larger file."""

    name: str
    source: bytes | Callable[[], bytes]
    stamp: str = ""
    """If given, it changes whenever the content does."""

    @property
    def content(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else self.source()


ImageSource = str | os.PathLike[str] | Encoded | Image.Image | np.ndarray | Tensor | DeepImage


def read_image(source: ImageSource) -> np.ndarray:
    """A file, PIL image or array as a uint8 array (height, width, 3): upright, sRGB, transparency on white."""
    return np.array(open_image(source))


def open_image(
    source: ImageSource,
    levels: Levels | None = None,
    scale: int | None = None,
    channels: Channels = None,
    clips: bool = False,
) -> Image.Image:
    """An RGB image. Given the `scale` that its short side will be brought to, a large JPEG is decoded smaller.

    Without `levels`, an image of more than 8 bits is scaled by its own range.
    """
    if isinstance(source, np.ndarray | Tensor):
        source = as_array(source)
        kind = "float" if source.dtype.kind == "f" else "integer"
        if source.dtype != np.uint8 and kind in (levels or ()):  # they say what its values mean
            source = from_samples(source, channels)
    image = decode(source, scale, channels)
    if isinstance(image, Image.Image):
        return image
    if levels is not None and image.span.kind not in levels:
        raise UnknownLevelsError(f"The image {name_of(source)} has more than 8 bits, and the model states no range.")
    with _naming_failures(source):
        return _finished(image.scaled(*(levels or levels_for([image.span]))[image.span.kind], clips))


def decode(source: ImageSource, scale: int | None = None, channels: Channels = None) -> Image.Image | DeepImage:
    """As `open_image`, but an image of more than 8 bits keeps its values."""
    if isinstance(source, np.ndarray):
        source = _from_array(as_array(source), channels)
    if isinstance(source, DeepImage):
        return _unless_shallow(source)
    if not isinstance(source, str | os.PathLike | Encoded | Image.Image):
        raise PlainnetError(
            f"An image must be a path, a PIL image, an array or a tensor, not a {type(source).__name__}."
        )
    if isinstance(source, Encoded):  # damage to the file around it is an error, and no reason to skip one image
        source = Encoded(source.name, source.content)
    with _naming_failures(source), shared(_pillows_settings):
        if isinstance(source, Image.Image):
            return _from_pillow(ImageOps.exif_transpose(source))
        if name_of(source).lower().endswith(_RAW_SUFFIXES):
            raise Image.UnidentifiedImageError
        with _open(source) as file:
            return _unless_shallow(_from_file(file, scale, channels))


def is_image(file: Path | Encoded) -> bool:
    """By its suffix, or else by its first bytes."""
    if file.name.lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        with _open(file) as opened:
            header = opened.read(scientific.HEADER_BYTES)
    except OSError:
        return False
    checks = (Image.OPEN[name][1] for name in _formats() if name not in ("BMP", "PPM"))  # text can begin as those do
    is_scan = scientific.is_dicom(header) and not file.name.endswith("DICOMDIR")
    return is_scan or any(check and check(header) for check in checks)


def name_of(source: ImageSource) -> str:
    if isinstance(source, Encoded):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "in memory"


def _open(file: str | os.PathLike[str] | Encoded) -> IO[bytes]:
    return io.BytesIO(file.content) if isinstance(file, Encoded) else user_path(file).open("rb")


@contextmanager
def _naming_failures(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except MemoryError:  # the machine's fault, not the file's
        raise
    except Exception as error:  # decoders raise almost any type on damaged data
        if isinstance(error, Image.UnidentifiedImageError):
            reason = f"it is not an image in a known format ({', '.join(_FORMATS | _OTHER_FORMATS)})"
        elif isinstance(error, Image.DecompressionBombError):
            reason = f"it has more than {MOST_PIXELS // 10**6} megapixels. Scale it down or cut it into tiles"
        elif isinstance(error, LookupError):  # whose message is only an index
            reason = _UNREAD
        else:
            reason = getattr(error, "strerror", None) or str(error).rstrip(".") or _UNREAD
        raise UnreadableImageError(name_of(source), reason) from error


@contextmanager
def _pillows_settings() -> Iterator[None]:
    """Pillow's size limit and its warnings are global, so they are ours only while some thread is decoding."""
    earlier = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow refuses twice this, from the header
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = earlier


@cache
def _formats() -> tuple[str, ...]:
    import pillow_heif

    Image.init()
    pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _from_file(file: IO[bytes], scale: int | None, channels: Channels) -> Image.Image | DeepImage:
    header = file.read(scientific.HEADER_BYTES)
    file.seek(0)
    if scientific.is_dicom(header):
        return scientific.read_dicom(file)
    if header.startswith(scientific.JPEG_2000):
        return scientific.read_jpeg_2000(file, channels)
    if header.startswith(scientific.JPEG_XL):
        return scientific.read_jpeg_xl(file, channels)
    if header.startswith(scientific.TIFF) and (tiff := scientific.read_tiff(file, channels)):
        return tiff
    image = Image.open(file, formats=_formats())
    if image.format == "PNG" and header[_PNG_DEPTH] == 16:  # Pillow would keep only the upper 8 bits of each colour
        import imagecodecs

        file.seek(0)
        return from_samples(imagecodecs.png_decode(file.read()), channels, image.info)
    if scale is not None and image.format in ("JPEG", "MPO"):
        image.draft(None, (2 * scale, 2 * scale))  # with this margin the resized image is all but the same
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _from_pillow(image)


def _from_pillow(image: Image.Image) -> Image.Image | DeepImage:
    if image.mode[0] not in "IF":
        return to_srgb(image)
    samples = np.asarray(image)
    if "transparency" in image.info and samples.dtype.kind == "u":
        opacity = (samples != image.info["transparency"]) * np.iinfo(samples.dtype).max
        samples = np.dstack([samples, opacity.astype(samples.dtype)])
    return from_samples(samples, None, image.info)


def _unless_shallow(image: Image.Image | DeepImage) -> Image.Image | DeepImage:
    if isinstance(image, Image.Image) or image.samples.dtype != np.uint8:
        return image
    if image.inverted or image.mode not in ("L", "RGB") or not math.isnan(image.no_data):
        return _finished(image.scaled(0, 255))
    picture = Image.fromarray(image.samples[..., 0] if image.mode == "L" else image.samples)
    picture.info.update(image.info)
    return _finished(picture)


def _finished(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    finished = to_srgb(image)
    finished.info |= {key: image.info[key] for key in ("patient", "unused_planes") if key in image.info}
    return finished


def as_array(image: np.ndarray | Tensor) -> np.ndarray:
    """(height, width, bands). A tensor has its bands first, as in torchvision."""
    if isinstance(image, Tensor):
        is_bands_first = image.ndim == 3 and image.shape[0] <= image.shape[2]
        image = image.detach().cpu().movedim(0, -1 if is_bands_first else 0)
        image = (image.float() if image.is_floating_point() else image).numpy()
    if image.size == 0 or image.ndim not in (2, 3):
        raise PlainnetError(f"An image array must be (height, width) or (height, width, bands), not {image.shape}.")
    if image.dtype.kind not in "biuf":
        raise PlainnetError(f"An image array must hold numbers, not {image.dtype}.")
    return np.atleast_3d(image * np.uint8(255) if image.dtype == bool else image)


def _from_array(array: np.ndarray, channels: Channels) -> DeepImage:
    if array.shape[2] not in (1, 3, 4) and not channels:
        raise PlainnetError(
            f"An image array must have 1, 3 or 4 bands last, unless channels are chosen, not {array.shape}."
        )
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype not in (np.uint8, np.uint16):
        found = f"{array.dtype} from {array.min()} to {array.max()}"
        raise PlainnetError(f"An image array must hold uint8, uint16, or floats from 0 to 1, not {found}.")
    is_picture = array.dtype == np.uint8 and array.shape[2] in (1, 3)  # as decoded images are, so chosen already
    return from_samples(array, None if is_picture else channels)

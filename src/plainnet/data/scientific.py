"""The files that Pillow would refuse or flatten: TIFFs with bands or deep samples, DICOM, JPEG 2000 and JPEG XL."""

import math
from dataclasses import replace
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from plainnet.data.deep import MOST_PIXELS, Channels, DeepImage, choose_bands, from_samples
from plainnet.errors import PlainnetError

HEADER_BYTES = 132
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_2000 = (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")
JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_MIN_IS_WHITE = 0
_MIN_IS_BLACK = 1
_RGB = 2
_CMYK = 5
_PREMULTIPLIED = 1
_PILLOWS_CODECS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)
_MOST_BANDS_AT_THE_END = 16
_GDAL_NODATA = 42113
_JPEG_XL_RATIOS = (1, 12 / 10, 4 / 3, 3 / 2, 16 / 9, 5 / 4, 2)


def is_dicom(header: bytes) -> bool:
    return header[128:HEADER_BYTES] == b"DICM"


def _check_size(pixels: float, samples: float = 0) -> None:
    if pixels > MOST_PIXELS or samples > 4 * MOST_PIXELS:
        raise Image.DecompressionBombError


def read_tiff(file: IO[bytes], channels: Channels) -> DeepImage | None:
    """The first plane, with all its bands. None for an ordinary picture, which Pillow reads."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        _check_size(page.imagewidth * page.imagelength, page.size)
        series = tiff.series[0]
        axes = series.axes
        if axes == "QYX" and series.shape[2] <= _MOST_BANDS_AT_THE_END < min(series.shape[:2]):
            axes = "YXC"  # an array that was saved without saying what its axes are
        elif channels and len(axes) == 3 and "S" not in axes:
            axes = "CYX"
        mode = {_MIN_IS_WHITE: "L", _MIN_IS_BLACK: "L", _RGB: "RGB", _CMYK: "CMYK"}.get(page.photometric, "")
        is_plain = page.samplesperpixel == len(mode) and page.compression in _PILLOWS_CODECS and "C" not in axes
        if page.dtype in (np.uint8, bool) and (not mode or (is_plain and not channels and len(tiff.pages) == 1)):
            return None
        if page.dtype is None or page.dtype.kind == "c" or not mode or {"C", "S"} <= set(axes):
            raise PlainnetError(f"its samples, shaped {series.shape}, are not the bands of one picture")
        _check_size(0, series.size if "C" in axes else 0)
        samples = series.asarray(maxworkers=1) if "C" in axes else page.asarray(maxworkers=1)
        samples = _first_plane(samples, axes if "C" in axes else page.axes)
        if page.dtype in (np.uint8, bool) and (bits := int(np.max(page.bitspersample))) < 8:
            samples = samples * np.uint8(255 // (2**bits - 1))

        stored = max(series.size // math.prod(samples.shape[:2]), len(tiff.pages) if len(tiff.series) == 1 else 0)
        if mode == "RGB" and not channels and not _has_opacity(page, samples, mode):
            samples = samples[..., :3]
        elif not channels and _has_opacity(page, samples, mode):
            mode += "a" if page.extrasamples[0] == _PREMULTIPLIED else "A"
        elif channels or mode != "CMYK":
            samples, mode = choose_bands(samples, channels)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        info = {
            "exif": exif.tobytes(),
            "icc_profile": page.iccprofile,
            "unused_planes": not channels and stored > len(mode),
        }
        no_data = float(page.tags.valueof(_GDAL_NODATA, "nan").replace(",", "."))
        return DeepImage(samples[..., : len(mode)], mode, info, page.photometric == _MIN_IS_WHITE, no_data)


def _first_plane(samples: np.ndarray, axes: str) -> np.ndarray:
    """(height, width, bands), at the first depth and time."""
    samples = samples[tuple(slice(None) if axis in "YXCS" else 0 for axis in axes)]
    kept = [axis for axis in axes if axis in "YXCS"]
    return np.atleast_3d(np.moveaxis(samples, [kept.index("Y"), kept.index("X")], [0, 1]))


def _has_opacity(page: Any, samples: np.ndarray, mode: str) -> bool:
    """Writers call any fourth band opacity, near infrared too. Real opacity is mostly all or nothing."""
    if mode == "CMYK" or samples.shape[2] != len(mode) + 1 or not any(page.extrasamples):
        return False
    is_opaque = samples[..., -1] == (1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max)
    return bool(is_opaque.any() and np.mean(is_opaque | (samples[..., -1] == 0)) >= 0.5)


def read_jpeg_2000(file: IO[bytes], channels: Channels) -> DeepImage:
    import imagecodecs

    content = file.read()
    start = content.index(JPEG_2000[0]) + 8  # where the codestream gives its size
    width, height = (int.from_bytes(content[place : place + 4]) for place in (start, start + 4))
    _check_size(width * height, width * height * int.from_bytes(content[start + 32 : start + 34]))
    return from_samples(imagecodecs.jpeg2k_decode(content), channels)


def read_jpeg_xl(file: IO[bytes], channels: Channels) -> DeepImage:
    import imagecodecs

    content = file.read()
    _check_size(_jpeg_xl_pixels(content))
    return from_samples(imagecodecs.jpegxl_decode(content, index=0), channels)


def _jpeg_xl_pixels(content: bytes) -> float:
    """From the size header, which the decoder offers no way to read alone."""
    box = min((place for name in (b"jxlc", b"jxlp") if (place := content.find(name)) > 0), default=0)
    start = content.index(JPEG_XL[0], 0 if content.startswith(JPEG_XL[0]) else box) + 2
    bits = int.from_bytes(content[start : start + 9], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height = side()
    return height * (height * _JPEG_XL_RATIOS[ratio - 1] if (ratio := take(3)) else side())


def read_dicom(file: IO[bytes]) -> DeepImage:
    """The first frame as a viewer shows it: rescaled, windowed, and with bone bright."""
    if not find_spec("pydicom"):
        raise PlainnetError("DICOM needs one more package: pip install pydicom")
    import pydicom
    from pydicom import pixels

    record = pydicom.dcmread(file, force=True)
    if "PixelData" not in record or "TransferSyntaxUID" not in record.file_meta:
        raise PlainnetError("it is not a DICOM file that holds a picture")
    _check_size(record.Rows * record.Columns)
    info = {"patient": str(record.get("PatientID", "")), "unused_planes": int(record.get("NumberOfFrames") or 1) > 1}
    samples = _dicom_frame(record)
    if record.PhotometricInterpretation == "PALETTE COLOR":
        samples = pixels.apply_color_lut(samples, record)
    if samples.ndim == 3:
        return replace(from_samples(samples), info=info)

    is_padding = samples == record.get("PixelPaddingValue", math.nan)
    values = pixels.apply_modality_lut(samples, record)
    image = DeepImage(values[..., None], "L", info, inverted=record.PhotometricInterpretation == "MONOCHROME1")
    if record.get("VOILUTSequence") or record.get("WindowWidth") not in (None, "", 0):
        black, white = pixels.apply_voi_lut(np.array([-(2**30), 2**30]), record)
        windowed = pixels.apply_voi_lut(values.astype(int) if record.get("VOILUTSequence") else values, record)
        shown = replace(image, samples=windowed[..., None]).scaled(float(black), float(white), clips=True)
        return DeepImage(np.asarray(shown)[..., None], "L", info)
    if is_padding.any() or values is not samples:
        return replace(image, samples=np.where(is_padding, np.nan, values).astype(np.float32)[..., None])
    return image


def _dicom_frame(record: Any) -> np.ndarray:
    """Lossless JPEG is common in clinics, and pydicom has no decoder of its own for it."""
    import imagecodecs
    from pydicom import encaps, pixels, uid

    decoders: dict[str, Any] = dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode)
    decoders |= dict.fromkeys([uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit], imagecodecs.jpeg8_decode)
    if record.file_meta.TransferSyntaxUID not in decoders:
        return pixels.pixel_array(record, index=0)
    frame = encaps.get_frame(record.PixelData, 0, number_of_frames=int(record.get("NumberOfFrames") or 1))
    shape = (record.Rows, record.Columns, *[3] * (record.SamplesPerPixel == 3))
    samples = np.empty(shape, f"u{record.BitsAllocated // 8}")  # a frame that claims another size is refused
    samples = decoders[record.file_meta.TransferSyntaxUID](frame, out=samples)
    spare = 8 * samples.itemsize - record.BitsStored
    return (samples << spare).view(f"i{samples.itemsize}") >> spare if record.PixelRepresentation else samples

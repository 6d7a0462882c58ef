import io
from contextlib import nullcontext
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from samples import REAL_DATA, make_images, needs_real_data, png

from plainnet import PlainnetError, read_image
from plainnet.data.images import Encoded, open_image

IMAGE = make_images(1, side=12)[0][0, :8]
SMOOTH = np.array(Image.fromarray(IMAGE[:2, :3]).resize((96, 64), Image.Resampling.BICUBIC))


def distance(image, expected):
    return abs(image.astype(float) - expected).mean()


def test_orientation_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).save("sideways.png", exif=exif)
    with Image.open("sideways.png") as opened:
        assert np.array_equal(read_image(opened), IMAGE)
    assert np.array_equal(read_image("sideways.png"), IMAGE)


def test_transparency_goes_on_white():
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save("clear.png")
    assert read_image("clear.png").min() == 255


def test_sixteen_bits_are_scaled_not_clipped():
    Image.fromarray(IMAGE[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert np.array_equal(read_image("deep.png")[..., 1], IMAGE[..., 0])


def test_the_format_comes_from_the_content():
    Path("really-png.JPEG").write_bytes(png(IMAGE))
    assert np.array_equal(read_image("really-png.JPEG"), IMAGE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png(IMAGE)[:99], "bad.png: .*truncated"),
        (b"text", "not an image"),
        (b"II*\0abcd", "not one that the decoder knows"),
    ],
)
def test_a_bad_file_is_named(content, message):
    Path("bad.png").write_bytes(content)
    with pytest.raises(PlainnetError, match=message):
        read_image("bad.png")


@pytest.mark.parametrize("array", [IMAGE.transpose(2, 0, 1), IMAGE.astype(float), IMAGE.astype(int), IMAGE[:0]])
def test_an_ambiguous_array_is_refused(array):
    with pytest.raises(PlainnetError, match="image array must"):
        read_image(array)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(6, np.rot90), (2, np.fliplr), (7, lambda a: a[::-1, ::-1].swapaxes(0, 1))]
)
def test_every_format_comes_upright(suffix, orientation, stored):
    read_image(Encoded("", png(SMOOTH)))  # registers HEIF with Pillow
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored(SMOOTH)).save(f"photo.{suffix}", exif=exif.tobytes())
    assert distance(read_image(f"photo.{suffix}"), SMOOTH) < 4


@pytest.mark.parametrize(
    ("mode", "suffix"), [("CMYK", "jpg"), ("CMYK", "tif"), ("P", "gif"), ("P", "png"), ("RGB", "ppm")]
)
def test_colour_modes(mode, suffix):
    Image.fromarray(SMOOTH).convert(mode, palette=Image.Palette.ADAPTIVE).save(f"photo.{suffix}")
    assert distance(read_image(f"photo.{suffix}"), SMOOTH) < 5


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    for profile, expected in ((swapped, SMOOTH[..., ::-1]), (srgb[:200], SMOOTH)):
        Image.fromarray(SMOOTH).save("photo.png", icc_profile=profile)
        assert distance(read_image("photo.png"), expected) < 1


@pytest.mark.parametrize(("mode", "key"), [("RGB", (9, 9, 9)), ("L", 9), ("P", 9), ("I;16", 9)])
def test_a_colour_key_goes_on_white(mode, key):
    image = Image.new(mode, (2, 1))
    image.putpalette([0] * 768) if mode == "P" else None
    image.putpixel((1, 0), key)
    image.save("keyed.png", transparency=key)
    assert read_image("keyed.png")[0, :, 0].tolist() == [0, 255]


@given(
    range_=st.sampled_from(
        [("u2", 4095), ("u2", 65535), (">u2", 1023), ("i4", 65535), ("f4", 1), ("f4", 255), ("f8", 1)]
    ),
    channels=st.sampled_from([1, 3]),
    planar=st.booleans(),
    compression=st.sampled_from([None, "zlib"]),
)
def test_deep_tiffs_are_scaled_never_clipped(range_, channels, planar, compression):
    (dtype, white) = range_
    expected = SMOOTH[..., :channels]
    samples = (expected * (white / 255)).astype(dtype)
    file = io.BytesIO()
    layout = {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"} if channels == 3 else {}
    tifffile.imwrite(
        file, (np.moveaxis(samples, 2, 0) if planar else samples).squeeze(), compression=compression, **layout
    )
    assert distance(read_image(Encoded("deep.tif", file.getvalue())), expected) < 0.6


def test_twelve_bit_colour_in_a_png_keeps_its_lower_bits():
    content = bytes(imagecodecs.png_encode(SMOOTH.astype(np.uint16) * 16))
    assert distance(read_image(Encoded("deep.png", content)), SMOOTH) < 0.6
    with pytest.raises(PlainnetError, match=r"deep\.png"):
        read_image(Encoded("deep.png", content[: len(content) // 2]))


@pytest.mark.parametrize(("side", "refused"), [(15_800, False), (15_900, True), (60_000, True)])
def test_the_size_limit_is_read_from_the_header(side, refused):
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG")
    content = file.getvalue().replace(b"\x08\x00\x08\x00\x08", b"\x08" + side.to_bytes(2) * 2)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(PlainnetError, match="250 megapixels") if refused else nullcontext():
        assert open_image(Encoded("huge.jpg", content), scale=256).size == (side // 8, side // 8)
    assert limit == Image.MAX_IMAGE_PIXELS


@needs_real_data
def test_every_sample_format_is_read():
    files = [file for file in (REAL_DATA / "image-formats").glob("*/*") if not file.name.startswith("LICENSE")]
    images = {file.name: read_image(file) for file in files}
    assert all(image.dtype == np.uint8 and image.shape[2] == 3 for image in images.values())
    assert all(
        distance(image, images["hopper.png"]) < 12 for name, image in images.items() if name.startswith("hopper.")
    )
    assert all(distance(image, images["Landscape_1.jpg"]) < 6 for name, image in images.items() if "Landscape" in name)
    assert all(image.max() > 100 for name, image in images.items() if "16bit" in name)

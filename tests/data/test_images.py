from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import make_images, png

from plainnet import PlainnetError, read_image
from plainnet.data.preprocessing import Preprocessing

IMAGE = make_images(1, side=12)[0][0, :8]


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


@pytest.mark.parametrize(("content", "message"), [(png(IMAGE)[:99], "bad.png: .*truncated"), (b"text", "not an image")])
def test_a_bad_file_is_named(content, message):
    Path("bad.png").write_bytes(content)
    with pytest.raises(PlainnetError, match=message):
        read_image("bad.png")


@pytest.mark.parametrize("array", [IMAGE.transpose(2, 0, 1), IMAGE.astype(float), IMAGE.astype(int), IMAGE[:0]])
def test_an_ambiguous_array_is_refused(array):
    with pytest.raises(PlainnetError, match="image array must"):
        read_image(array)


def test_fitted_preprocessing_standardises():
    pixels = torch.from_numpy(make_images(30)[0])
    pixels[..., 2] = 7
    std, mean = torch.std_mean(Preprocessing(size=32).fitted_to(pixels).normalise(pixels), (0, 2, 3))
    torch.testing.assert_close(torch.cat([mean, std]), torch.tensor([0.0, 0, 0, 1, 1, 0]), atol=1e-3, rtol=0)

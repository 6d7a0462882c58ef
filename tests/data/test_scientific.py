from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import read_data, write_dicom

import plainnet
from plainnet import PlainnetError, read_image
from plainnet.data import scientific
from plainnet.data.images import open_image

COLOUR = [20, 120, 220]
BANDS = np.full((20, 20, 4), [*COLOUR, 12], np.uint8)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (BANDS, {}),
        (BANDS, {"photometric": "rgb", "extrasamples": [0]}),
        (BANDS[..., :3], {"photometric": "minisblack", "planarconfig": "contig"}),
        (BANDS[..., :3].transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (
            np.stack([BANDS[..., :3].transpose(2, 0, 1)] * 2),
            {"ome": True, "photometric": "minisblack", "metadata": {"axes": "ZCYX"}},
        ),
    ],
    ids=["near infrared", "an unnamed band", "three greys", "ImageJ", "OME"],
)
def test_a_tiffs_bands_are_its_colours(samples, options, dtype):
    tifffile.imwrite("a.tif", samples.astype(dtype), **options or {"photometric": "rgb"})
    assert read_image("a.tif")[0, 0].tolist() == COLOUR


def test_more_bands_are_chosen_or_accounted_for():
    for label in "ab":
        Path("data", label).mkdir(parents=True)
        tifffile.imwrite(f"data/{label}/0.tif", BANDS + ord(label), photometric="rgb")
    assert [each.kind for each in read_data("data").findings] == ["blank", "unused planes"]
    tifffile.imwrite("a.tif", np.dstack([BANDS, BANDS]), photometric="minisblack", planarconfig="contig")
    with pytest.raises(PlainnetError, match=r"8 bands.*--channels"):
        read_image("a.tif")
    assert open_image("a.tif", channels=(8, 3, 1)).getpixel((0, 0)) == (12, 220, 20)


def test_real_opacity_in_a_tiff_goes_on_white():
    tifffile.imwrite("a.tif", np.array([[[*COLOUR, 255], [*COLOUR, 0]]], np.uint8), photometric="rgb")
    assert read_image("a.tif")[0].tolist() == [COLOUR, [255] * 3]


def test_signed_bytes_rise():
    tifffile.imwrite("a.tif", np.array([[-128, -1, 0, 127]], np.int8))
    assert (np.diff(read_image("a.tif")[0, :, 0].astype(int)) > 0).all()


@pytest.mark.parametrize(
    "content",
    [
        imagecodecs.jpeg2k_encode(BANDS[..., :3].copy()),
        imagecodecs.jpeg2k_encode(BANDS[..., :3].astype(np.uint16), codecformat="j2k"),
        imagecodecs.jpegxl_encode(BANDS[..., :3].copy(), lossless=True),
        imagecodecs.jpegxl_encode(BANDS[..., :3].astype(np.uint16), lossless=True, usecontainer=True),
    ],
    ids=["jp2", "deep j2k", "jxl", "deep jxl"],
)
def test_jpeg_2000_and_xl(content, monkeypatch):
    Path("a").write_bytes(content)
    assert read_image("a")[0, 0].tolist() == COLOUR
    monkeypatch.setattr(scientific, "MOST_PIXELS", 399)
    with pytest.raises(PlainnetError, match="megapixels"):
        read_image("a")


def test_a_tiff_with_webp_inside():
    tifffile.imwrite("a.tif", BANDS[..., :3], compression="webp", compressionargs={"lossless": True})
    assert read_image("a.tif")[0, 0].tolist() == COLOUR


def test_opacity_that_is_zero_everywhere_hides_nothing():
    Image.fromarray(np.array([[[*COLOUR, 0], [0, 0, 0, 0]]], np.uint8)).save("a.png")
    assert read_image("a.png")[0, 0].tolist() == COLOUR


def test_a_colour_key_is_the_same_through_pillow():
    Image.fromarray(np.array([[0, 50_000]], np.uint16)).save("a.png", transparency=0)
    with Image.open("a.png") as opened:
        assert np.array_equal(read_image(opened), read_image("a.png"))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kind=st.sampled_from([("u2", 65_535), ("i2", -9999), ("f4", -9999), ("f4", 65_535), ("i4", 65_535)]),
    values=st.sampled_from([(0, 200), (0, 4000), (100, 15_000), (900, 1000)]),
    seed=st.integers(0, 99),
)
def test_one_wild_pixel_changes_no_other_image(kind, values, seed):
    dtype, wild = kind
    images = np.random.default_rng(seed).uniform(*values, (6, 16, 16)).astype(dtype)
    clean = read_data((images.copy(), [0, 1] * 3), group="none").levels()
    images[0, 3, 3] = wild
    spoilt = read_data((images, [0, 1] * 3), group="none").levels()
    before, after = (np.asarray(open_image(images[1], levels), int) for levels in (clean, spoilt))
    assert abs(before - after).max() <= 1 and open_image(images[0], spoilt).size == (16, 16)


@pytest.mark.parametrize(("missing", "tags"), [(-9999, []), (77, [(42113, "s", 0, "77", True)]), (-3.4e38, [])])
def test_no_data_is_black_and_sets_no_range(missing, tags):
    values = np.full((16, 16), 0.5, np.float32)
    values[:8] = missing
    tifffile.imwrite("a.tif", values, extratags=tags)
    assert read_image("a.tif")[[0, -1], 0, 0].tolist() == [0, 128]


def test_levels_are_a_window_that_the_model_keeps():
    images = np.random.default_rng(0).integers(-1000, 2000, (12, 8, 8))
    model = plainnet.load(plainnet.train((images, [0, 1] * 6), levels=(-100, 155), epochs=1, width=0.125).run)
    assert np.array_equal(np.asarray(model.preprocessing.open(images[0], 8))[..., 0], (images[0] + 100).clip(0, 255))


@pytest.mark.parametrize("compress", [None, imagecodecs.ljpeg_encode])
@pytest.mark.parametrize(
    ("shade", "expected"), [("MONOCHROME2", [0, 0, 128, 255]), ("MONOCHROME1", [255, 255, 127, 0])]
)
def test_dicom_is_rescaled_windowed_and_inverted(shade, expected, compress):
    stored = np.array([[0, 420, 520, 2000]] * 4, np.uint16)  # -1000, -160, 40 and 3000 in Hounsfield units
    window = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": [40, 9], "WindowWidth": [400, 9]}
    write_dicom(Path("scan"), stored, shade, compress, **window)
    assert read_image("scan")[0, :, 0].tolist() == expected


def test_dicoms_patient_is_a_group():
    for row, scan in enumerate(np.random.default_rng(0).integers(4000, size=(12, 16, 16), dtype=np.uint16)):
        write_dicom(Path("data", "ab"[row % 2], f"IM{row}"), scan, PatientID=f"P{row // 3}")
    assert plainnet.inspect("data").items() >= {"images": 12, "groups": 4}.items()

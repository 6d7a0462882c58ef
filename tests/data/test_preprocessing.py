from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from samples import make_images

import plainnet
from plainnet.data.deep import Span, levels_for
from plainnet.data.preprocessing import Preprocessing, choose_fit


def test_fitted_preprocessing_standardises():
    pixels = make_images(30)[0]
    pixels[..., 2] = 7
    std, mean = torch.std_mean(Preprocessing(size=32).fitted_to(pixels).normalise(torch.tensor(pixels)), (0, 2, 3))
    torch.testing.assert_close(torch.cat([mean, std]), torch.tensor([0.0, 0, 0, 1, 1, 0]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "fit"),
    [
        ([(500, 333), (240, 320), (240, 240)], "crop"),
        ([(640, 480)], "stretch"),
        ([(900, 100), (950, 100)], "stretch"),
        ([(900, 100), (300, 100), (100, 400)], "pad"),
    ],
)
def test_the_fit_follows_the_shapes(sizes, fit):
    assert choose_fit(np.array(sizes * 20), may_crop=True) == fit


def test_padding_keeps_the_ends_and_the_shape():
    strip = np.zeros((20, 160, 3), np.uint8)
    strip[:, :10, 0] = strip[:, -10:, 2] = 255
    view = Preprocessing(size=32, pad=True).view(strip)
    assert view[16, [0, -1]].tolist() == [[255, 0, 0], [0, 0, 255]] and (view[:, 16, 0] == 0).sum() == 4


def test_a_large_jpeg_is_decoded_smaller_to_the_same_effect():
    Image.fromarray(make_images(1, side=40)[0][0]).resize((3000, 2000), Image.Resampling.BICUBIC).save("large.jpg")
    preprocessing = Preprocessing(size=224, scales=(256, 256))
    reduced = preprocessing.view("large.jpg")
    full = preprocessing.view(plainnet.read_image("large.jpg"))
    assert 0 < abs(reduced.astype(int) - full).mean() < 1


@pytest.mark.parametrize(
    ("kind", "low", "high", "levels"),
    [
        ("integer", 3, 3000, (0, 4095)),
        ("integer", -1000, 3000, (-1024, 4095)),
        ("float", 0.1, 0.7, (0, 1)),
        ("float", 0, 0.001, (0, 2**-9)),
        ("float", 290, 310, (285, 315)),
    ],
)
def test_levels_hold_the_whole_set(kind, low, high, levels):
    assert levels_for([Span(kind, low, low), Span(kind, high, high)]) == {kind: levels}


@pytest.fixture
def twelve_bit():
    """Two classes that differ only in brightness, which scaling each image by itself would hide."""
    for index, noise in enumerate(np.random.default_rng(0).random((40, 16, 16))):
        name, peak = ("dim", 1000) if index % 2 else ("bright", 4000)
        Path("data", name).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"data/{name}/{index}.tif", (noise * peak).astype(np.uint16))


def test_one_rule_scales_a_set_and_is_saved_with_the_model(twelve_bit):
    model = plainnet.load(plainnet.train("data", epochs=3, width=0.25).run)
    assert model.preprocessing.levels == {"integer": (0, 4095)}
    assert model.predict("data/dim/1.tif")["top"][0]["label"] == "dim"
    with pytest.raises(plainnet.PlainnetError, match="takes 0 to 4095"):
        model.predict(np.full((16, 16), 60_000, np.uint16))


def test_a_model_with_no_rule_takes_one_from_all_that_it_is_given(trained, twelve_bit, monkeypatch):
    monkeypatch.setattr("plainnet.model.infer._MOST_IMAGES_PER_BATCH", 1)
    paths = ["data/dim/1.tif", "data/bright/0.tif"]
    found, expected = (
        trained.features(images, "conv1_1")["conv1_1"]
        for images in (paths, [tifffile.imread(path) / 4095 for path in paths])
    )
    assert np.array_equal(found, expected)

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import make_images

from plainnet.data.augmentation import Augmentation, colour_offsets, jitter, reorient
from plainnet.data.batches import Batches
from plainnet.data.crops import blank_windows, crops, find_window, resampled
from plainnet.data.preprocessing import Preprocessing

PIXELS = torch.from_numpy(make_images(40, side=8)[0])
STRETCHED = Preprocessing(size=8)
PLAIN = Augmentation(shift=0, border="black", mirror="never")


def epoch_in_order(augmentation, epoch=0, pixels=PIXELS, preprocessing=STRETCHED):
    pixels = pixels.numpy() if isinstance(pixels, torch.Tensor) else pixels
    pixels, rows, _ = zip(*Batches(pixels, preprocessing, augmentation, 16, 0).epoch(epoch), strict=True)
    return torch.cat(pixels)[torch.cat(rows).argsort()]


@given(images=st.integers(2, 40), batch_size=st.integers(2, 50))
def test_every_image_comes_once_and_never_alone(images, batch_size):
    batches = [batch[:2] for batch in Batches(PIXELS[:images].numpy(), STRETCHED, PLAIN, batch_size, 0).epoch(0)]
    assert sorted(torch.cat([rows for _, rows in batches]).tolist()) == list(range(images))
    assert all(2 <= len(rows) <= max(3, batch_size) and torch.equal(pixels, PIXELS[rows]) for pixels, rows in batches)


@pytest.mark.parametrize(("border", "mode"), [("reflect", "reflect"), ("black", "constant")])
def test_shifts_are_crops_of_the_padded_image(border, mode):
    padded = np.pad(PIXELS.numpy(), [(0, 0), (2, 2), (2, 2), (0, 0)], mode)
    corners = [
        next((i, j) for i, j in np.ndindex(5, 5) if np.array_equal(whole[i : i + 8, j : j + 8], moved))
        for whole, moved in zip(
            padded, epoch_in_order(Augmentation(shift=2, border=border, mirror="never")), strict=True
        )
    ]
    assert {i for i, _ in corners} == {j for _, j in corners} == set(range(5))


def test_alternate_mirroring_shows_the_other_side_next_epoch():
    first, second = (
        epoch_in_order(Augmentation(shift=0, border="black", mirror="alternate"), epoch) for epoch in (0, 1)
    )
    assert torch.equal(first.flip(2), second)
    assert 10 < (first == PIXELS).flatten(1).all(1).sum() < 30


def test_colour_noise_worked_by_hand():
    # Eigenvalues 0.25, 0.04 and 0.01, along (0.8, 0.6, 0), (0, 0, 1) and (-0.6, 0.8, 0).
    covariance = np.array([[0.1636, 0.1152, 0], [0.1152, 0.0964, 0], [0, 0, 0.04]])
    expected = [0.8 * 0.025 - 0.6 * 0.003, 0.6 * 0.025 + 0.8 * 0.003, -0.008]
    assert colour_offsets(covariance, np.array([[0.1, -0.2, 0.3]]))[0] == pytest.approx(expected)


def test_colour_noise_comes_from_the_training_set_and_is_drawn_for_each_use():
    pixels = torch.zeros(2000, 8, 8, 3, dtype=torch.uint8)
    pixels[:, :4, :, 0] = 255  # only red varies, with variance 1/4
    first, second = (epoch_in_order(replace(PLAIN, colour_noise=0.1), epoch, pixels) - pixels for epoch in (0, 1))
    assert first[..., 0].std().item() == pytest.approx(255 * 0.1 / 4, rel=0.05) and first[..., 1:].abs().max() < 1e-6
    assert first.std((1, 2)).max() < 1e-4 and not torch.equal(first, second)


@pytest.mark.parametrize(("crop_from", "lefts"), [("whole", range(13)), ("central square", range(5, 8))])
def test_crops_reach_everywhere_they_may(crop_from, lefts):
    places = np.stack([*np.indices((10, 20)), np.zeros((10, 20))], axis=2).astype(np.uint8)
    crops = epoch_in_order(
        replace(PLAIN, crop_from=crop_from), 0, [places] * 200, Preprocessing(size=8, scales=(10, 10))
    )
    assert set(crops[:, 0, 0, 0].tolist()) == {0, 1, 2} and set(crops[:, 0, 0, 1].tolist()) == set(lefts)


@pytest.mark.parametrize(
    ("augmentation", "preprocessing"),
    [
        (PLAIN, Preprocessing(size=28, scales=(32, 64))),
        (replace(PLAIN, zoom=1.6), Preprocessing(size=32, scales=(40, 40))),
    ],
)
def test_scale_jitter_spans_its_range(augmentation, preprocessing):
    ramp = np.tile(np.arange(0, 256, 4, dtype=np.uint8)[:, None, None], (1, 90, 3))
    crops = epoch_in_order(augmentation, 0, [ramp] * 300, preprocessing).float()
    scales = 256 * 20 / (crops[:, 24, 0, 0] - crops[:, 4, 0, 0])
    assert (scales.min(), scales.mean(), scales.max()) == pytest.approx((32, 48, 64), abs=1.5)


def test_crops_are_mirrored():
    cropped = Preprocessing(size=8, scales=(8, 8))
    first, second = (epoch_in_order(replace(PLAIN, mirror="alternate"), n, PIXELS, cropped) for n in (0, 1))
    assert torch.equal(first.flip(2), second) and 10 < (first == PIXELS).flatten(1).all(1).sum() < 30


def test_cutout_hides_one_whole_square_anywhere():
    cut = epoch_in_order(replace(PLAIN, cutout=6), 0, PIXELS | 1, Preprocessing(size=8, mean=(0, 0, 0)))
    hidden = (cut == 0).all(3)
    assert (hidden.sum((1, 2)) == 36).all() and torch.equal(cut[~hidden], (PIXELS | 1)[~hidden].float())
    assert {tuple(mask.nonzero()[0].tolist()) for mask in hidden} == set(np.ndindex(3, 3))


def test_jitter_worked_by_hand():
    preprocessing = Preprocessing(size=1, mean=(100 / 255,) * 3, std=(50 / 255,) * 3)
    pixels = torch.tensor([160, 130, 100], dtype=torch.uint8).expand(3, 1, 1, 3)
    changed = jitter(pixels, np.diag([-1, 0.5, 0.2]), preprocessing)[:, 0, 0]
    torch.testing.assert_close(changed, torch.tensor([[130.0, 130, 130], [190, 145, 100], [170, 140, 110]]))


@given(st.integers(12, 40), st.integers(0, 20), st.booleans(), st.integers(0, 99))
def test_windows_are_resampled_as_by_pillow_singly_or_as_a_batch(stored, longer, is_tall, seed):
    random = np.random.default_rng(seed)
    cpu = torch.device("cpu")
    image = random.integers(256, size=(stored + longer * is_tall, stored + longer * (not is_tall), 3), dtype=np.uint8)
    draws = [(int(random.integers(8, stored + 1)), random.random(2)) for _ in range(4)]
    windows = [find_window(image, 8, scale, place) for scale, place in draws]
    assert [window.shape for window in windows] == [(round(8 * stored / scale),) * 2 + (3,) for scale, _ in draws]
    expected = [Image.fromarray(window).resize((8, 8), Image.Resampling.BILINEAR) for window in windows]
    for prepared in (windows, [resampled(window, 8) for window in windows]):
        batch = blank_windows(4, max(map(len, prepared)), cpu)
        for index, window in enumerate(prepared):
            batch.put(index, window)
        assert abs(crops(batch, 8, cpu).numpy() - np.array(expected, int)).max() <= 2  # both passes round


@pytest.mark.parametrize("preprocessing", [STRETCHED, Preprocessing(size=4, scales=(4, 8))])
def test_every_change_stays_on_the_device(preprocessing):
    changes = Augmentation(shift=1, border="black", mirror="random", colour_noise=0.1, colour_jitter=0.1, cutout=2)
    batches = Batches(PIXELS.numpy(), preprocessing, changes, 10, 0, torch.device("meta"))
    shapes = [tuple(batch.pixels.shape) for batch in batches.epoch(0) if batch.pixels.is_meta]
    assert shapes == [(10, preprocessing.size, preprocessing.size, 3)] * 4


def test_an_epoch_can_be_entered_at_any_step():
    batches = Batches(PIXELS.numpy(), STRETCHED, replace(PLAIN, shift=2, colour_noise=0.1), 10, 0)
    for whole, late in zip(list(batches.epoch(1))[2:], batches.epoch(1, first_step=2), strict=True):
        assert torch.equal(whole.pixels, late.pixels)


def test_turns_and_flips_give_all_eight_ways():
    pixels = torch.arange(8 * 3 * 3 * 3).view(8, 3, 3, 3)
    flipped, turns = np.divmod(np.arange(8), 4)
    found = reorient(pixels.clone(), flipped, turns)
    for image, own, flip, turn in zip(pixels.numpy(), found.numpy(), flipped, turns, strict=True):
        np.testing.assert_array_equal(own, np.rot90(image[::-1] if flip else image, turn))

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import make_images

from plainnet.data.augmentation import Augmentation, epoch_batches

PIXELS = torch.from_numpy(make_images(40, side=8)[0])


def epoch_in_order(augmentation, epoch=0):
    pixels, rows = map(
        torch.cat, zip(*epoch_batches(PIXELS, torch.arange(40), augmentation, 16, 0, epoch), strict=True)
    )
    return pixels[rows.argsort()]


@given(images=st.integers(2, 40), batch_size=st.integers(2, 50))
def test_every_image_comes_once_and_never_alone(images, batch_size):
    plain = Augmentation(shift=0, border="black", mirror="never")
    batches = list(epoch_batches(PIXELS[:images], torch.arange(images), plain, batch_size, 0, 0))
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

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from samples import read_data

import plainnet
from plainnet.data import store

ROWS = np.random.default_rng(0).permutation(60)[:35]


@pytest.fixture
def shelf(photos, tmp_path, monkeypatch):
    """Keeps images of several shapes in files of 16, and counts the decoding."""
    dataset = read_data(photos)
    decoded = []
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(store, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(store, "_IMAGES_PER_FILE", 16)

    def shaped(image):
        return image[: 5 + image[0, 0, 0] % 9, ::2]

    def check(stop_after=None):
        def decode(image):
            if len(decoded) == stop_after:
                raise KeyboardInterrupt
            decoded.append(1)
            return shaped(image)

        kept = store.keep(dataset, ROWS, np.arange(60), store.Decoder(decode, "test", 1e6))
        assert all(np.array_equal(a, shaped(b)) for a, b in zip(kept, dataset.select(ROWS), strict=True))
        return kept

    return SimpleNamespace(check=check, decoded=decoded, dataset=dataset, folder=tmp_path / "stores")


def test_it_is_built_once_and_its_size_is_stated_first(shelf, capsys):
    shelf.check()
    assert "60 images" in (said := capsys.readouterr().err) and "about 0.1 GB" in said
    shelf.check()
    assert len(shelf.decoded) == 60 and not capsys.readouterr().err


def test_a_stopped_build_goes_on(shelf):
    with pytest.raises(KeyboardInterrupt):
        shelf.check(stop_after=40)
    shelf.check()
    assert len(shelf.decoded) == 40 + 60 - 32


def test_builders_share_the_work(shelf):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: shelf.check(), range(3)))
    assert len(shelf.decoded) == 60


def test_only_changed_or_damaged_files_are_made_again(shelf):
    shelf.check()
    shelf.dataset.images[3] = 255 - shelf.dataset.images[3]
    shelf.dataset.digests[3] = 1
    shelf.check()
    assert len(shelf.decoded) == 60 + 16
    for file in shelf.folder.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    shelf.check()
    assert len(shelf.decoded) == 60 + 16 + 60


def test_without_room_images_are_decoded_on_demand(shelf, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e7))
    shelf.check()
    assert len(shelf.decoded) == len(ROWS) and "decoded each time" in capsys.readouterr().err


def test_a_cache_that_is_deleted_during_a_run_does_no_harm(shelf):
    kept = shelf.check()
    before = list(kept)
    shutil.rmtree(shelf.folder, ignore_errors=True)  # Windows will not delete the lock
    assert not any(file.path.exists() for file in kept.files)
    assert all(map(np.array_equal, kept, before))


def test_a_run_is_the_same_from_files_as_from_memory(shelf, trained, photos):
    run = plainnet.train(photos, epochs=3, device="cpu", quiet=True).run
    assert any(shelf.folder.iterdir())
    assert (run / "model.safetensors").read_bytes() == (trained.run / "model.safetensors").read_bytes()

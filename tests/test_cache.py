import json
import os
import shutil
import time
from pathlib import Path

import pytest
from samples import snapshot

import plainnet
from plainnet import cache
from plainnet.data import store

DAY = 24 * 3600


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def put(path, size=1000, age=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    for each in (path, path.parent):
        os.utime(each, (time.time() - age,) * 2)
    return path


def test_it_is_shown_and_cleared_but_the_users_own_files_stay(root, command):
    mine = [put(root / name) for name in ("notes.txt", "data/cifar10/mine.png", "weights/a.pth", "stores/shop/a.jpg")]
    ours = ["data/cifar10/cifar-10-python.tar.gz.partial", "weights/alexnet-owt-7be5be79.pth", f"kernels/{'a' * 16}/k"]
    ours = [put(root / name, 10**6) for name in ours]
    code, shown, _ = command("cache")
    assert code == 0 and "holds 3.0 MB" in shown and "1.0 MB  download of cifar10" in shown
    assert json.loads(command("cache", "--clear", "--json")[1])["bytes"] == 0
    assert all(path.exists() for path in mine) and not any(path.exists() for path in ours)


def test_the_pixels_of_deleted_data_go(root, photos, command, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES_IN_MEMORY", 0)
    data = Path(shutil.copytree(photos, "private")).resolve()
    plainnet.train(data, epochs=1, width=0.25, quiet=True)
    assert f"decoded images of {data}" in command("cache")[1]
    shutil.rmtree(data)
    plainnet.evaluate("runs/private-vgg11_cifar", photos)
    assert not any((root / "stores").iterdir())


def test_the_oldest_go_beyond_the_limit_but_not_the_latest_store_or_one_in_use(root, monkeypatch):
    monkeypatch.setenv("PLAINNET_CACHE_GB", "2.5e-6")
    latest, *others = (put(root / "stores" / (str(n) * 24) / "pixels", 1000 if n else 9000, n * DAY) for n in range(5))
    with cache.using(others[-1].parent):
        os.utime(others[-1].parent, (time.time() - 4 * DAY,) * 2)
        cache.tidy()
    assert [path.exists() for path in (latest, *others)] == [True, True, True, False, True]


def test_what_is_long_unused_or_was_left_half_written_goes(root):
    folder = root / "stores" / ("a" * 24)
    going = put(root / "kernels" / ("b" * 16) / "k", age=31 * DAY), put(folder / f".{'c' * 32}.partial/x", age=DAY)
    staying = put(folder / f".{'d' * 32}.partial/x"), put(root / "data/mnist/t10k-labels-idx1-ubyte.gz", age=99 * DAY)
    cache.tidy()
    assert not any(path.exists() for path in going) and all(path.exists() for path in staying)


def test_a_limit_that_is_no_number_removes_nothing(root, monkeypatch, command):
    put(root / "kernels" / ("b" * 16) / "k")
    before = snapshot(root)
    monkeypatch.setenv("PLAINNET_CACHE_GB", "lots")
    code, _, said = command("cache")
    assert code == 2 and "PLAINNET_CACHE_GB" in said and snapshot(root) == before

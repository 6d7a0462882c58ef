"""The real download code, against a server on this machine."""

import gc
import hashlib
import shutil
from pathlib import Path

import pytest
from loopback import serving
from samples import make_images, write_cifar_binary, write_folders, write_idx

import plainnet
from plainnet.data import known
from plainnet.data.sources import read_dataset


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
    public, splits = tmp_path / "public", (make_images(9), make_images(6, seed=1))
    write_idx(public, *splits)
    for number in (10, 100):
        folder = write_cifar_binary(tmp_path / str(number) / "batches", *splits, hundred=number == 100)
        shutil.make_archive(public / f"cifar-{number}-binary", "gztar", folder.parent)
    for split, images in zip(("train", "test"), splits, strict=True):
        write_folders(tmp_path / "nette" / "imagenette2-320" / split, *images)
    Path(shutil.make_archive("nette", "gztar", "nette")).rename(public / "imagenette2-320.tgz")
    with serving({path.name: path.read_bytes() for path in public.iterdir()}) as server:
        for name, download in known.DOWNLOADS.items():
            checksums = {file: f"md5:{hashlib.md5(server.files[file]).hexdigest()}" for file in download.files}
            monkeypatch.setitem(known.DOWNLOADS, name, known.Download(server.url, checksums))
        yield server


@pytest.mark.parametrize("name", known.DOWNLOADS)
def test_a_set_is_downloaded_once(server, name):
    for _ in range(2):
        assert {split: len(rows) for split, rows in read_dataset(name).splits.items()} == {"train": 9, "test": 6}
    assert server.served == len(known.DOWNLOADS[name].files)


@pytest.mark.filterwarnings("ignore:.*socket")  # pooch leaves a broken connection to the garbage collector
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("missing", "HTTP 404"),
        ("cut", "connection failed"),
        ("cut with no length", "checksum"),
        ("changed", "checksum"),
    ],
)
def test_a_failed_download_gives_the_offline_route_and_keeps_nothing(server, tmp_path, fault, reason):
    server.fault = fault
    with pytest.raises(plainnet.PlainnetError, match=reason) as failure:
        plainnet.train("cifar10", out="run")
    assert not Path("run").exists() and not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))

    place = Path(str(failure.value).partition("save it as ")[2].removesuffix("."))
    place.write_bytes(server.files[place.name])
    assert len(read_dataset("cifar10").images) == 15 and server.served == 1
    del failure
    gc.collect()


def test_a_damaged_copy_is_fetched_again(server, tmp_path):
    read_dataset("cifar10")
    next((tmp_path / "cache").rglob("*.tar.gz")).write_bytes(b"damaged")
    assert len(read_dataset("cifar10").images) == 15 and server.served == 2

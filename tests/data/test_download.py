"""The real download code, against a server on this machine."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from loopback import serving
from samples import make_images, read_data, write_cifar_binary, write_cifar_python, write_folders, write_idx

import plainnet
from plainnet import terminal
from plainnet.data import download, known

CONTENT = np.random.default_rng(0).bytes(10 << 16)
PIECE = 1 << 16


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "_SECONDS_BETWEEN_TRIES", 0)
    public = tmp_path / "public"
    splits = (make_images(9), make_images(6, seed=1))
    write_idx(public, *splits)
    for number in (10, 100):
        for kind, write in (("binary", write_cifar_binary), ("python", write_cifar_python)):
            folder = write(tmp_path / f"{number}{kind}" / "batches", *splits, hundred=number == 100)
            shutil.make_archive(public / f"cifar-{number}-{kind}", "gztar", folder.parent)
    for split, images in zip(("train", "test"), splits, strict=True):
        write_folders(tmp_path / "nette" / "imagenette2-320" / split, *images)
    Path(shutil.make_archive("nette", "gztar", "nette")).rename(public / "imagenette2-320.tgz")
    with serving({path.name: path.read_bytes() for path in public.iterdir()} | {"file": CONTENT}) as server:

        def moved_here(source):
            checksums = {file: f"md5:{hashlib.md5(server.files[file]).hexdigest()}" for file in source.files}
            otherwise = source.otherwise and moved_here(source.otherwise)
            return replace(source, url=server.url, files=checksums, otherwise=otherwise)

        for name, source in known.DOWNLOADS.items():
            monkeypatch.setitem(known.DOWNLOADS, name, moved_here(source))
        yield server


def fetch(server):
    checksum = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"
    return download.fetch(f"{server.url}file", checksum, Path("got/file")).read_bytes()


@pytest.mark.parametrize("name", known.DOWNLOADS)
def test_a_set_is_downloaded_once(server, name):
    for _ in range(2):
        assert {split: len(rows) for split, rows in read_data(name).splits.items()} == {"train": 9, "test": 6}
    assert len(server.starts) == len(known.DOWNLOADS[name].files)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifars_second_source_gives_the_same_data_and_is_then_kept_to(server, name, tmp_path):
    first = read_data(name).fingerprint()
    shutil.rmtree(tmp_path / "cache")
    archive = server.files.pop(file := next(iter(known.DOWNLOADS[name].files)))
    assert read_data(name).fingerprint() == first
    server.files[file] = archive
    assert read_data(name).fingerprint() == first and len(server.starts) == 2


@pytest.mark.parametrize(
    ("fault", "ends_at", "reason"),
    [
        ("missing", 0, "HTTP 404"),
        ("", 100, "connection failed"),
        ("no length", 100, "checksum"),
        ("changed", 1 << 30, "checksum"),
    ],
)
def test_a_failed_download_gives_the_offline_route(server, tmp_path, fault, ends_at, reason):
    server.fault = fault
    server.ends_at = ends_at
    with pytest.raises(plainnet.PlainnetError, match=reason) as failure:
        plainnet.train("cifar10", out="run")
    assert not Path("run").exists() and not any((tmp_path / "cache").rglob("*.gz"))

    place = Path(str(failure.value).partition("save it as ")[2].removesuffix("."))
    tries = len(server.starts)
    place.write_bytes(server.files[place.name])
    assert len(read_data("cifar10").images) == 15 and len(server.starts) == tries


def test_a_damaged_copy_is_fetched_again(server, tmp_path):
    read_data("cifar10")
    next((tmp_path / "cache").rglob("*.tar.gz")).write_bytes(b"damaged")
    assert len(read_data("cifar10").images) == 15 and len(server.starts) == 2


def test_a_download_goes_on_after_each_break_and_shows_its_progress(server, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_PLAIN_LINES", 0)
    server.most_at_once = 2 * PIECE
    assert fetch(server) == CONTENT and server.starts == list(range(0, len(CONTENT), 2 * PIECE))
    assert "Downloading: 70%" in capsys.readouterr().err


@pytest.mark.parametrize("has_ranges", [True, False])
def test_the_next_command_goes_on_where_one_gave_up(server, has_ranges):
    server.ends_at = 4 * PIECE
    server.has_ranges = has_ranges
    with pytest.raises(plainnet.PlainnetError, match=r"the first 0\.3 MB are kept"):
        fetch(server)
    server.ends_at = len(CONTENT)
    server.starts = []
    assert fetch(server) == CONTENT and server.starts == [4 * PIECE if has_ranges else 0]


@pytest.mark.parametrize("part", [CONTENT, bytes(PIECE), CONTENT + b"more"], ids=["whole", "wrong", "too long"])
def test_whatever_part_was_left_the_file_comes_out_right(server, part):
    Path("got").mkdir()
    Path("got/file.partial").write_bytes(part)
    assert fetch(server) == CONTENT and not Path("got/file.partial").exists()


def test_commands_that_start_together_download_once(server):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fetch, [server] * 3)) == [CONTENT] * 3
    assert server.starts == [0]

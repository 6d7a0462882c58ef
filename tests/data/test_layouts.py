import gzip
import os
import pickle
import shutil
import struct
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import (
    COLOURS,
    REAL_DATA,
    make_images,
    needs_real_data,
    read_data,
    snapshot,
    write_cifar_binary,
    write_cifar_python,
    write_folders,
    write_idx,
    write_parquet,
)

from plainnet import PlainnetError, read_image
from plainnet.data.known import CIFAR10_CLASSES, FASHION_CLASSES, mirroring_is_harmless

TRAIN = make_images(9)
TEST = make_images(6, seed=1)
DEBIANS_FASHION = Path("/usr/share/datasets/fashion-mnist")


def write_split_folders(root, train, test):
    write_folders(root / "Train", *train)
    return write_folders(root / "TEST", *test).parent


WRITERS = {
    "cifar10 binary": write_cifar_binary,
    "cifar100 binary": partial(write_cifar_binary, hundred=True),
    "cifar10 python": write_cifar_python,
    "cifar100 python": partial(write_cifar_python, hundred=True, protocol=5),
    "parquet": write_parquet,
    "parquet with other columns": partial(write_parquet, columns=("image", "fine_label")),
    "folders": write_split_folders,
}


def contents(dataset, split):
    rows = dataset.splits[split]
    return sorted((dataset.classes[dataset.labels[row]], read_image(dataset.images[row]).tobytes()) for row in rows)


@pytest.mark.parametrize("packing", ["folder", "gztar", "tar", "zip"])
@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_the_same_images(tmp_path, layout, packing):
    WRITERS[layout](tmp_path / "data" / "wrapper", TRAIN, TEST)
    dataset = read_data("data" if packing == "folder" else shutil.make_archive("data", packing, "data"))
    for split, (images, labels) in (("train", TRAIN), ("test", TEST)):
        expected = sorted((COLOURS[label], image.tobytes()) for image, label in zip(images, labels, strict=True))
        assert contents(dataset, split) == expected


@pytest.mark.parametrize("zipped", [True, False])
def test_idx(tmp_path, zipped):
    dataset = read_data(write_idx(tmp_path, TRAIN, TEST, zipped))
    assert dataset.classes == ("0", "1", "2")
    assert np.array_equal(dataset.select(dataset.splits["test"]), TEST[0][..., 0])
    assert np.array_equal(dataset.labels[dataset.splits["train"]], TRAIN[1])


def test_a_batch_as_python_2_pickled_it(tmp_path):
    pixels = bytes(range(256)) * 12
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
    )
    content = b"\x80\x02}(U\x04data" + array + struct.pack("<I", 3072) + pixels + b"tbU\x06labels]K\x07au."
    (tmp_path / "test_batch").write_bytes(content)
    dataset = read_data(tmp_path)
    assert dataset.classes[dataset.labels[0]] == "horse"
    assert dataset.images[0].transpose(2, 0, 1).tobytes() == pixels


def test_a_pickle_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({b"data": Payload()}))
    with pytest.raises(PlainnetError, match=r"asks to run \w+\.mkdir"):
        read_data(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_clutter_is_neither_a_class_nor_an_image(tmp_path):
    write_folders(tmp_path, *TRAIN)
    for clutter in (".ipynb_checkpoints/a.png", "__MACOSX/red/a.png", "red/._a.png", "red/Thumbs.db", "README.txt"):
        (tmp_path / clutter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / clutter).write_text("not an image")
    (tmp_path / "red" / "loop").symlink_to(tmp_path)
    dataset = read_data(tmp_path)
    assert (dataset.classes, len(dataset.images)) == (("blue", "green", "red"), 9)


@pytest.mark.parametrize("packing", ["gztar", "bztar", "xztar", "tar", "zip"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.7])
def test_a_cut_archive_is_refused_and_nothing_is_written(tmp_path, packing, kept):
    archive = Path(shutil.make_archive("data", packing, write_cifar_binary(tmp_path / "data", TRAIN, TEST)))
    archive.write_bytes(archive.read_bytes()[: int(kept * archive.stat().st_size)])
    before = snapshot(tmp_path)
    with pytest.raises(PlainnetError, match=f"{archive.name} is damaged"):
        read_data(archive)
    assert snapshot(tmp_path) == before


def test_a_tar_cut_between_two_files_is_refused(tmp_path):
    archive = Path(shutil.make_archive("data", "tar", write_folders(tmp_path / "data", *TRAIN)))
    with tarfile.open(archive) as tar:
        end = tar.getmembers()[-1].offset
    archive.write_bytes(archive.read_bytes()[:end])
    with pytest.raises(PlainnetError, match="ends early"):
        read_data(archive)


def test_a_changed_byte_in_a_gzipped_tar_is_noticed(tmp_path):
    tar = Path(shutil.make_archive("data", "tar", write_cifar_binary(tmp_path / "data", TRAIN, TEST)))
    content = bytearray(gzip.compress(tar.read_bytes(), compresslevel=0))
    content[len(content) // 3] ^= 1
    Path("data.tgz").write_bytes(content)
    with pytest.raises(PlainnetError, match="CRC"):
        read_data("data.tgz")


def test_an_archive_past_the_limit_is_refused_from_its_header():
    member = tarfile.TarInfo("data_batch_1.bin")
    member.size = 5 << 30
    Path("huge.tar").write_bytes(member.tobuf())
    with pytest.raises(PlainnetError, match="more than 4 GiB"):
        read_data("huge.tar")


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    writer=st.sampled_from([write_cifar_binary, write_cifar_python, write_idx, write_parquet]),
    which=st.integers(0, 3),
    place=st.integers(-300, 300),
    byte=st.none() | st.integers(0, 255),
)
def test_damage_gives_data_or_a_clear_error(tmp_path, writer, which, place, byte):
    shutil.rmtree("data", ignore_errors=True)
    files = sorted(writer(tmp_path / "data", TRAIN, TEST).iterdir())
    content = bytearray((file := files[which % len(files)]).read_bytes())
    place %= len(content)
    content[place:] = b"" if byte is None else bytes([byte]) + content[place + 1 :]
    file.write_bytes(content)
    try:
        dataset = read_data("data")
    except PlainnetError as error:
        assert str(tmp_path) in str(error)
    else:
        assert len(dataset.images) == len(dataset.labels) and dataset.labels.max() < len(dataset.classes)


@pytest.mark.parametrize(
    ("writer", "old", "new", "message"),
    [
        (write_parquet, "train-00000-of-00001.parquet", "train-00000-of-00002.parquet", "one of 2 shards, but 1"),
        (write_cifar_binary, "data_batch_1.bin", "data_batch_2.bin", "data_batch_1 is missing"),
        (write_idx, "t10k-labels-idx1-ubyte.gz", "other", "needs its t10k-labels"),
        (write_split_folders, "TEST", "extra", "'extra' is beside the splits"),
    ],
)
def test_incomplete_layouts_are_named(tmp_path, writer, old, new, message):
    (writer(tmp_path, TRAIN, TEST) / old).rename(tmp_path / new)
    with pytest.raises(PlainnetError, match=message):
        read_data(tmp_path)


def test_stray_foreign_and_nameless_images(tmp_path):
    write_folders(tmp_path / "data" / "export", *TRAIN)
    Path("data/export/red/000.png").rename("data/overview.png")
    Path("data/export/red/003.png").rename("data/export/red/IMG_3")
    Path("data/export/scans").mkdir()
    Path("data/export/scans/a.dcm").write_bytes(bytes(200))
    dataset = read_data("data")
    assert (dataset.classes, len(dataset.images)) == (("blue", "green", "red"), 8)
    assert [Path(name).name for name, _ in dataset.skipped] == ["a.dcm"]
    assert [finding.files for finding in dataset.findings] == [["overview.png"]]
    with pytest.raises(PlainnetError, match="not in a class folder"):
        read_data("data/export/red")


@pytest.mark.parametrize("packing", ["folder", "zip"])
def test_a_folder_with_a_table_and_no_class_folders(tmp_path, packing):
    write_folders(tmp_path / "data" / "study", *TRAIN, classes=["images"] * 3)
    Path("data/study/labels.csv").write_text("path,label\n./images/000.png,a\nimages/001.png,b")
    dataset = read_data("data" if packing == "folder" else shutil.make_archive("data", packing, "data"))
    assert dataset.classes == ("a", "b") and np.array_equal(dataset.images[1], TRAIN[0][1])


def test_two_sets_in_one_folder_are_ambiguous(tmp_path):
    write_idx(tmp_path / "MNIST" / "raw", TRAIN, TEST)
    write_cifar_python(tmp_path / "cifar-10-batches-py", TRAIN, TEST)
    with pytest.raises(PlainnetError, match="more than one data set"):
        read_data(tmp_path)


def test_digits_are_never_mirrored():
    digits = read_data("digits")
    assert len(digits.images) == 1797 and np.max(digits.images) == 255
    assert not mirroring_is_harmless(digits.classes) and not mirroring_is_harmless(COLOURS)
    assert mirroring_is_harmless(CIFAR10_CLASSES) and mirroring_is_harmless(["T - shirt / top", *FASHION_CLASSES[1:]])


@pytest.mark.skipif(not DEBIANS_FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_real_fashion_mnist_is_told_from_mnist():
    dataset = read_data(DEBIANS_FASHION)
    assert (dataset.classes, len(dataset.splits["train"])) == (FASHION_CLASSES, 60_000)


@needs_real_data
def test_real_cifar10():
    dataset = read_data(REAL_DATA / "cifar10")
    assert dataset.classes == CIFAR10_CLASSES
    assert np.bincount(dataset.labels[dataset.splits["test"]]).tolist() == [1000] * 10

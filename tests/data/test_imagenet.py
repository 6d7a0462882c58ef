import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from imagenet_samples import ALL, IMAGES, LABEL_WRITERS, STEMS, WNIDS, devkit, kaggle, put, write_photos
from samples import png, read_data

from plainnet import PlainnetError, read_image
from plainnet.data.known import imagenet_classes
from plainnet.data.layouts import parquet


def check(data, **sizes):
    dataset = read_data(data)
    rows = dataset.splits["validation"]
    found = {Path(dataset.names[row]).stem: dataset.classes[dataset.labels[row]] for row in rows}
    assert found == dict(zip(STEMS, WNIDS, strict=True)) and not dataset.skipped
    assert {name: len(rows) for name, rows in dataset.splits.items()} == sizes


@pytest.mark.parametrize("write_labels", LABEL_WRITERS)
def test_a_flat_validation_folder_gets_its_labels(write_labels):
    write_photos("data")
    write_labels("data")
    check("data", train=4, validation=4)
    check("data/val", validation=4)


def test_kaggles_layout_from_any_level():
    write_photos("data/ILSVRC/Data/CLS-LOC")
    kaggle("data")
    put("data/ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG", png(IMAGES[9]))
    put(f"data/ILSVRC/Annotations/CLS-LOC/train/{ALL[0]}/{ALL[0]}_1.xml", "<annotation/>")
    put("data/ILSVRC/ImageSets/CLS-LOC/val.txt", "".join(f"{stem} {n + 1}\n" for n, stem in enumerate(STEMS)))
    for level in ("data", "data/ILSVRC", "data/ILSVRC/Data/CLS-LOC"):
        check(level, train=4, validation=4)
    check("data/ILSVRC/Data/CLS-LOC/val", validation=4)


def test_missing_labels_are_never_guessed():
    write_photos("data")
    with pytest.raises(PlainnetError, match=r"00000001.JPEG has no label.*LOC_val_solution"):
        read_data("data")
    devkit("data")
    Path("data/ILSVRC2012_devkit_t12/data/meta.mat").unlink()
    with pytest.raises(PlainnetError, match=r"without the devkit's meta.mat"):
        read_data("data")
    put("data/imagenet_2012_validation_synset_labels.txt", "\n".join(WNIDS[:3]))
    with pytest.raises(PlainnetError, match=r"no ImageNet class for .*00000004"):
        read_data("data")


def test_a_meta_mat_that_would_crash_scipy():
    write_photos("data")
    devkit("data")
    file = Path("data/ILSVRC2012_devkit_t12/data/meta.mat")
    wnid = b"\x09\0\0\0" + ALL[0].encode()
    file.write_bytes(file.read_bytes().replace(b"\x10\0\0\0" + wnid, b"\xff\xff\0\0" + wnid))  # its type
    with pytest.raises(PlainnetError, match=r"meta.mat does not list the synsets"):
        read_data("data")


def test_large_shards_are_read_on_demand_and_named_by_wnid(monkeypatch):
    names = [f"{name}, a synonym" for name in imagenet_classes().values()]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    Path("data").mkdir()
    for split, rows, label in (("train", slice(8), 65), ("validation", slice(8, 11), 970), ("test", slice(11, 12), -1)):
        columns = {"image": [{"bytes": png(image)} for image in IMAGES[rows]], "label": [label] * len(IMAGES[rows])}
        table = pyarrow.table(columns, metadata=metadata)
        pyarrow.parquet.write_table(table, f"data/{split}-00000-of-00001.parquet", row_group_size=3)
    held = read_data("data")
    monkeypatch.setattr(parquet, "MOST_BYTES_HELD", 0)
    monkeypatch.setattr("plainnet.data.survey._MOST_BYTES_KEPT", 0)
    lazy = read_data("data")
    assert lazy.fingerprint() == held.fingerprint() and list(lazy.splits) == ["train", "validation"]
    assert [lazy.classes[label] for label in lazy.labels] == [ALL[65]] * 8 + [ALL[970]] * 3
    assert all(callable(lazy.images[row].source) for row in range(11))
    assert all(np.array_equal(read_image(lazy.images[row]), IMAGES[row]) for row in (10, 0, 7, 3))


@pytest.mark.parametrize("held", [0, parquet.MOST_BYTES_HELD])
def test_a_row_without_an_image_is_named_in_shards_of_any_size(monkeypatch, held):
    monkeypatch.setattr(parquet, "MOST_BYTES_HELD", held)
    images = [{"bytes": None if row == 7 else png(image)} for row, image in enumerate(IMAGES)]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": [0, 1] * 6}), "a.parquet", row_group_size=3)
    with pytest.raises(PlainnetError, match="row 7 lacks an image"):
        read_data("a.parquet")

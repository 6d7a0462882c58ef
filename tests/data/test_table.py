from pathlib import Path

import pytest

from plainnet import PlainnetError
from plainnet.data.sources import read_listing


@pytest.fixture
def read():
    Path("data/images").mkdir(parents=True)
    for name in ("a.png", "é b.png"):
        Path("data/images", name).touch()

    def read(content):
        Path("data/labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_listing("data/labels.csv")

    return read


@pytest.mark.parametrize(
    "content",
    [
        "path,label\nimages/a.png,n02\nimages/é b.png,n01",
        "\ufeffFile Name;Class\r\nimages\\a.png;n02\r\n;\r\nimages\\é b.png;n01\r\n\r\n",
        'My labels, 2026\n\nwnid\tnote\tpath\n n02 \t"a\tb"\timages/a.png\nn01\t\timages/é b.png\n',
        "images/a.png n02\nimages/é b.png n01",
        "id,finding\nC:\\me\\images\\A.PNG,n02\nC:\\me\\images\\é b.png,n01",
        "image_id|dx\na|n02\né b|n01",
        "sep=;\r\nImage Path;Species\rimages/a.png;n02\rimages/e\u0301 b.png;n01",
    ],
)
def test_tables_as_they_are_saved(read, content):
    dataset = read(content)
    assert [path.name for path in dataset.images] == ["a.png", "é b.png"] and dataset.images[0].exists()
    assert [dataset.classes[label] for label in dataset.labels] == ["n02", "n01"]


def test_a_group_column(read):
    (groups,) = read("path,label,Patient ID\nimages/a.png,x,P1\nimages/é b.png,y,p1 ").groups.values()
    assert groups[0] == groups[1] != 0
    assert read("path,label\nimages/a.png,x").groups == {}


@pytest.mark.parametrize("row", ["images/c.png,x", "images/é b.png,", "images/é b.png,NA"])
def test_a_row_without_its_file_or_label_is_named_and_left_out(read, row):
    listing = read(f"path,label\nimages/a.png,x\n{row}")
    named = [name for name, _ in listing.skipped] + [name for finding in listing.findings for name in finding.files]
    assert len(listing.images) == 1 and named == [row.partition(",")[0]]


def test_a_split_column(read):
    splits = read("path,label,split\nimages/a.png,x,Val\nimages/é b.png,y,train").splits
    assert {name: rows.tolist() for name, rows in splits.items()} == {"validation": [0], "train": [1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no images"),
        ("path,label\nimages/a.png,", "no column of labels"),
        ("path,label\nimages/c.png,x", "No column .* names images.*--images"),
        ("path,label,Label\nimages/a.png,x,y\nimages/é b.png,x,z", "Several columns .* 3 'Label' .*--label"),
        ('path,label\nimages/a.png,"x\nimages/a.png,y', "quotes"),
        ("path,label\nimages/a.png,x,y", "more cells"),
        ("path,label\nimages/a.png,x\nimages/a.png,y", "Line 3 .* again"),
        ("path,label,split\nimages/a.png,x,other", "split 'other'"),
        ("path,label\nimages/é b.png,x".encode("cp1252"), "UTF-8"),
        ("path,label\nimages/a.png,chêne".encode("cp1252"), "line 2 .* UTF-8"),
        ("path,label\nimages/a.png,x".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_table_is_explained(read, content, message):
    with pytest.raises(PlainnetError, match=message):
        read(content)

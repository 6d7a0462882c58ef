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
        "sep=;\r\nImage Path;Species\rimages/a.png;n02\rimages/e\u0301 b.png;n01",
    ],
)
def test_tables_as_they_are_saved(read, content):
    dataset = read(content)
    assert [path.name for path in dataset.images] == ["a.png", "é b.png"] and dataset.images[0].exists()
    assert [dataset.classes[label] for label in dataset.labels] == ["n02", "n01"]


def test_a_group_column(read):
    assert read("path,label,Patient ID\nimages/a.png,x,P1\nimages/é b.png,y,p1 ").groups.tolist() == ["p1", "p1"]
    assert read("path,label\nimages/a.png,x").groups is None


def test_a_split_column(read):
    splits = read("path,label,split\nimages/a.png,x,Val\nimages/é b.png,y,train").splits
    assert {name: rows.tolist() for name, rows in splits.items()} == {"validation": [0], "train": [1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("images/a.png,x", "no header"),
        ("path,label", "lists no images"),
        ("path,label\nimages/a.png,", "Line 2 .* has no label"),
        ("path,label\nimages/c.png,x", "Line 2 .* no file"),
        ("path,label\nC:\\me\\a.png,x", "another computer"),
        ("path,label,Label\nimages/a.png,x,y", "two label columns"),
        ('path,label\nimages/a.png,"x\nimages/a.png,y', "quotes"),
        ("path,label\nimages/a.png,x,y", "more cells"),
        ("path,label\nimages/a.png,x\nimages/a.png,y", "Line 3 .* again"),
        ("path,label,split\nimages/a.png,x,dev", "split 'dev'"),
        ("path,label\nimages/é b.png,x".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_table_is_explained(read, content, message):
    with pytest.raises(PlainnetError, match=message):
        read(content)

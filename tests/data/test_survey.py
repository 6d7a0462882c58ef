from pathlib import Path

import pytest
from samples import make_images, read_data, write_folders

from plainnet.data import survey


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The files that get decoded."""
    monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
    write_folders(tmp_path / "data", *make_images(120, side=4))
    files = []
    decode = survey.decode
    monkeypatch.setattr(survey, "decode", lambda file, *how: files.append(file.name) or decode(file, *how))
    return files


def test_only_changed_files_are_checked_again(opened):
    first = read_data("data")
    opened.clear()
    assert read_data("data").fingerprint() == first.fingerprint() and opened == []
    Path("data/red/000.png").write_bytes(b"damaged since")
    assert len(read_data("data").skipped) == 1 and opened == ["000.png"]


def test_hashes_from_another_way_of_decoding_are_not_reused(opened, monkeypatch):
    read_data("data")
    monkeypatch.setattr(survey, "DECODING", "another")
    read_data("data")
    assert len(opened) == 240


@pytest.mark.parametrize("kept", [0, 50, 999])
def test_a_damaged_record_only_costs_time(opened, kept):
    first = read_data("data")
    for record in Path("cache/surveys").glob("*.npy"):
        record.write_bytes(record.read_bytes()[:kept])
    assert read_data("data").fingerprint() == first.fingerprint() and len(opened) == 240

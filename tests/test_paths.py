"""Names and links that are unusual, but valid."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from samples import CAN_EXPORT, link, make_images, write_folders

import plainnet
from plainnet.files import shell_word

BRIEFLY = "--epochs", 1, "--width", 0.25


def every_command(command, data, photo, prefix):
    """The exit code and last message of those that fail."""
    run = f"{prefix}run"
    jobs = [
        ("train", data, *BRIEFLY, "--out", run),
        ("resume", run),
        ("summary", run),
        ("evaluate", run, "--data", data, "--report", f"{prefix}report.html"),
        ("predict", run, photo, data, "--out", f"{prefix}table.csv"),
        ("predict", run, photo),
        ("explain", run, photo, "--out", f"{prefix}picture.png"),
        ("features", run, data, "--layer", "pool5", "--out", f"{prefix}features"),
        *[("export", run, f"{prefix}net.onnx")] * CAN_EXPORT,
        ("train", data, "--weights", run, "--epochs", 1),
        ("compare", data, "--vary", "width=0.125,0.25", "--epochs", 1, "--seeds", 1, "--out", f"{prefix}compared"),
        ("cache",),
    ]
    return [(job[0], code, said.splitlines()[-1:]) for job in jobs for code, _, said in [command(*job)] if code]


def test_a_name_that_begins_with_a_tilde_is_only_a_name(command, photos):
    shutil.copytree(photos, "~data")
    shutil.copy(photos / "red" / "000.png", "~copy.png")
    assert every_command(command, "~data", "./~copy.png", "~") == [] and Path("~run/report.html").exists()


def test_a_tilde_and_a_slash_are_home(command, photos, tmp_path, monkeypatch):
    shutil.copytree(photos, "home/data")
    monkeypatch.setenv("PLAINNET_CACHE", str(plainnet.cache.cache_folder()))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    assert every_command(command, "~/data", "~/data/red/000.png", "~/") == []
    Path("home/names.txt").write_text("a\nb\nc\n")
    assert plainnet.load("~/run", classes="~/names.txt").classes == ["a", "b", "c"] and not Path("~").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every name is Unicode")
def test_names_that_are_not_utf8(command):
    name = os.fsdecode(b"caf\xe9")
    data = write_folders(Path(name), *make_images(60), classes=(name, "green", "blue"))
    assert every_command(command, data, data / name / "000.png", name) == []
    assert name in plainnet.load(f"{name}run").classes


def test_a_link_that_points_at_itself_is_named(command, photos, trained):
    shutil.copytree(photos, "data")
    link("data/red/loop.png", "loop.png")
    link("data/loop", "loop")
    link("loop", "loop")
    code, printed, said = command("train", "data", *BRIEFLY, "--json")
    assert code == 0 and json.loads(printed)["skipped"] == 1 and "loop.png" in said
    assert len(trained.predict("data")) == 60
    for call in (plainnet.train, plainnet.load, plainnet.resume, trained.predict, plainnet.read_image):
        with pytest.raises(plainnet.PlainnetError, match="loop"):
            call("loop")
    for call in (lambda out: plainnet.train("data", out=out), lambda out: trained.save(f"{out}/model.safetensors")):
        with pytest.raises(plainnet.PlainnetError, match="loop"):
            call("loop")


@pytest.mark.parametrize(
    ("name", "posix", "windows"),
    [
        ("digits-2", "digits-2", "digits-2"),
        ("my run", "'my run'", '"my run"'),
        ("a&b", "'a&b'", '"a&b"'),
        ("$(a)", "'$(a)'", None),
        ("%PATH%", "%PATH%", None),
    ],
)
def test_a_hint_is_quoted_for_the_users_shell(monkeypatch, name, posix, windows):
    path = Path(name)
    for platform, expected in (("linux", posix), ("win32", windows)):
        monkeypatch.setattr(sys, "platform", platform)
        assert shell_word(path) == expected


def test_a_name_that_no_system_allows(trained):
    for call in (plainnet.train, plainnet.load, plainnet.resume, trained.predict, trained.save, plainnet.read_image):
        with pytest.raises(plainnet.PlainnetError):
            call("a\0b")


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere the shell expands wildcards")
def test_windows_expands_wildcards_and_nothing_else(command, trained, photos):
    for name in ("a[1].png", "a1.png", "%OS%.png"):
        shutil.copy(photos / "red" / "000.png", name)
    for given, meant in (("a[1].png", ["a[1].png"]), ("%OS%.png", ["%OS%.png"]), ("a*.png", ["a1.png", "a[1].png"])):
        _, printed, _ = command("predict", trained.run, given, "--json")
        assert [json.loads(line)["path"] for line in printed.splitlines()] == meant

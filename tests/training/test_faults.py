import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load
from samples import make_images, snapshot, write_folders

import plainnet
from plainnet import PlainnetError, terminal
from plainnet.training import interruptions
from plainnet.training.run_folder import RunFolder
from plainnet.training.train import Trainer

# Dropout, and three steps an epoch
train = partial(plainnet.train, arch="alexnet_cifar", width=0.25, epochs=3, batch_size=15, device="cpu")


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return (train(photos, out=tmp_path_factory.mktemp("unbroken"), quiet=True).run / "model.safetensors").read_bytes()


def during_step(monkeypatch, number, action):
    step = Trainer.update
    calls = iter(range(1, 999))

    def disturbed(*arguments):
        if next(calls) == number:
            action()
        return step(*arguments)

    monkeypatch.setattr(Trainer, "update", disturbed)


def saved_at(run):
    _, saved = RunFolder(Path(run)).read_checkpoint()
    return len(saved.history), saved.partway.steps


def resumed(run, **settings):
    return (plainnet.resume(run, **settings).run / "model.safetensors").read_bytes()


@pytest.fixture
def usual_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and nohup with SIGHUP."""
    earlier = {number: signal.signal(number, usual) for number, usual in interruptions._USUAL_HANDLERS.items()}
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("number", "ending", "step", "place"),
    [
        (signal.SIGINT, KeyboardInterrupt, 2, (0, 2)),
        (signal.SIGTERM, SystemExit, 6, (1, 3)),
        (signal.SIGBREAK if sys.platform == "win32" else signal.SIGHUP, SystemExit, 4, (1, 1)),
    ],
)
def test_a_signal_saves_the_step_and_prints_how_to_go_on(
    photos, unbroken, usual_ctrl_c, monkeypatch, capsys, number, ending, step, place
):
    before = signal.getsignal(number)
    during_step(monkeypatch, step, lambda: signal.raise_signal(number))
    with pytest.raises(ending):
        train(photos, out="my run")
    hint = 'plainnet resume "my run"' if sys.platform == "win32" else "plainnet resume 'my run'"
    assert hint in capsys.readouterr().err and signal.getsignal(number) is before
    assert saved_at("my run") == place and resumed("my run") == unbroken


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no terminals that hang up")
def test_a_terminal_that_closes_leaves_the_run_saved(photos, usual_ctrl_c):
    ours, theirs = os.openpty()
    flags = "--width 0.25 --epochs 9999 --batch-size 2 --device cpu --out run"
    with subprocess.Popen([sys.executable, "-m", "plainnet", "train", photos, *flags.split()], stderr=theirs) as job:
        os.close(theirs)
        while b"Epoch" not in os.read(ours, 1 << 16):
            pass
        os.close(ours)
        job.send_signal(signal.SIGHUP)
        job.send_signal(signal.SIGHUP)
    assert job.returncode == 128 + signal.SIGHUP and saved_at("run")[1] > 0


@pytest.fixture
def stopped(photos, monkeypatch):
    """After two of its three epochs."""
    with monkeypatch.context() as patches, pytest.raises(SystemExit):
        during_step(patches, 7, sys.exit)
        train(shutil.copytree(photos, "data"), out="run")


@pytest.mark.parametrize("place", ["weights", "record"])
def test_a_damaged_checkpoint_is_named_and_nothing_is_overwritten(stopped, place):
    content = Path("run/checkpoint.safetensors").read_bytes()
    middle = len(content) // 2
    zeroed = content[:middle] + bytes(64) + content[middle + 64 :]
    Path("run/checkpoint.safetensors").write_bytes(
        zeroed if place == "weights" else content.replace(b'steps\\": 0', b'steps\\": 1')
    )
    before = {path: kept for path, kept in snapshot("run").items() if path.name != ".lock"}
    with pytest.raises(PlainnetError, match=r"checkpoint\.safetensors has been damaged"):
        plainnet.resume("run")
    assert snapshot("run").items() >= before.items()


def test_a_run_without_its_checkpoint_does_not_start_again(stopped):
    Path("run/checkpoint.safetensors").unlink()
    before = snapshot("run")
    with pytest.raises(PlainnetError, match=r"checkpoint\.safetensors is missing"):
        plainnet.resume("run")
    assert snapshot("run") == before


def test_an_older_checkpoint_leaves_the_model_until_it_has_caught_up(stopped, photos, unbroken, monkeypatch):
    shutil.copy("run/model.safetensors", "later")
    for step, job in ((2, partial(train, photos, out="early")), (4, partial(plainnet.resume, "run"))):
        with monkeypatch.context() as patches, pytest.raises(SystemExit):
            patches.setattr(interruptions, "_SECONDS_BETWEEN_SAVES", -1)
            during_step(patches, step, sys.exit)
            job()
        shutil.copy("early/checkpoint.safetensors", "run")
    assert Path("run/model.safetensors").read_bytes() == Path("later").read_bytes() and resumed("run") == unbroken


def held_out_files(run):
    return list(map(Path, RunFolder(Path(run)).read_splits().test_names))


def test_test_images_lost_or_changed_during_a_run_are_named_and_left_out(monkeypatch, capsys):
    def spoil():
        lost, changed, *others = held_out_files("run")
        lost.unlink()
        shutil.copy(others[-1], changed)

    during_step(monkeypatch, 2, spoil)
    model = train(write_folders(Path("data"), *make_images(60, side=80)), out="run")
    said, report, table = (
        capsys.readouterr().err,
        *(Path("run", name).read_text("utf-8") for name in ("report.html", "report.predictions.csv")),
    )
    assert (model.result.images, model.result.skipped) == (10, 2)
    assert all(
        str(file) in said and str(file.relative_to(file.parents[1])) in report and str(file) not in table
        for file in held_out_files("run")[:2]
    )


def test_a_stopped_run_goes_on_without_a_test_image_but_not_without_a_training_one(stopped, unbroken, capsys):
    lost, broken, *_ = tests = held_out_files("run")
    trained_on = next(file for file in Path("data").resolve().glob("*/*") if file not in tests)
    lost.unlink()
    broken.write_bytes(b"")
    trained_on.rename("aside")
    with pytest.raises(PlainnetError, match="not the data that this run began on"):
        plainnet.resume("run")
    Path("aside").rename(trained_on)
    torch.testing.assert_close(load(resumed("run")), load(unbroken), rtol=0, atol=0)
    assert str(lost) in capsys.readouterr().err
    result = plainnet.resume("run").result
    assert (result.images, result.skipped) == (10, 2)


@pytest.mark.parametrize("is_closed_in_time", [True, False])
def test_a_history_that_excel_has_open_does_not_stop_the_run(photos, unbroken, monkeypatch, capsys, is_closed_in_time):
    with ExitStack() as excel:

        def refuse(source, target, replace=Path.replace):
            if Path(target).name == "history.csv":
                raise PermissionError(errno.EACCES, "Access is denied")
            return replace(source, target)

        def open_it():
            if sys.platform == "win32":
                excel.enter_context(Path("run/history.csv").open())
            else:
                excel.enter_context(mock.patch.object(Path, "replace", refuse))

        during_step(monkeypatch, 4, open_it)
        during_step(monkeypatch, 8, excel.close if is_closed_in_time else list)
        assert (train(photos, out="run").run / "model.safetensors").read_bytes() == unbroken
    assert "history.csv open" in capsys.readouterr().err and len(RunFolder(Path("run")).read_history()) == 3
    assert Path("run/history.final.csv").exists() != is_closed_in_time


def test_the_time_left_leaves_out_compiling(photos, monkeypatch, capsys):
    now = time.perf_counter
    waited = []

    def compile_for_an_hour():
        with terminal.off_the_clock():
            waited.append(3600)

    monkeypatch.setattr(terminal, "time", SimpleNamespace(perf_counter=lambda: now() + sum(waited)))
    monkeypatch.setattr(terminal, "_uncounted_seconds", 0.0)
    during_step(monkeypatch, 1, compile_for_an_hour)
    train(photos)
    assert re.search(r"Epoch 1/3 .*, \d+ s left", capsys.readouterr().err)


def test_long_epochs_are_saved_by_the_clock(photos, unbroken, monkeypatch):
    monkeypatch.setattr(interruptions, "_SECONDS_BETWEEN_SAVES", -1)
    during_step(monkeypatch, 6, sys.exit)
    with pytest.raises(SystemExit):
        train(photos, out="run")
    assert saved_at("run") == (1, 2) and resumed("run") == unbroken


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_leaves_the_last_state_whole(photos, unbroken, monkeypatch, capsys, code):
    def refuse(descriptor):
        os.ftruncate(descriptor, 9)
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patches, pytest.raises(PlainnetError, match=f"checkpoint.*{os.strerror(code)}"):
        during_step(patches, 4, lambda: patches.setattr(os, "fsync", refuse))
        train(photos, out="run")
    assert "plainnet resume run" in capsys.readouterr().err and not list(Path("run").glob(".*.partial"))
    assert saved_at("run") == (1, 0) and resumed("run") == unbroken


def test_running_out_of_memory_says_what_to_lower(photos, monkeypatch):
    during_step(monkeypatch, 4, lambda: torch.empty(1 << 58))
    with pytest.raises(PlainnetError, match=r"ran out of memory.*--images-per-pass below 15"):
        train(photos, out="run")
    assert plainnet.resume("run", images_per_pass=4).result.images == 12


def test_a_run_can_be_resumed_as_soon_as_its_folder_appears(photos, unbroken):
    flags = "--arch alexnet_cifar --width 0.25 --epochs 3 --batch-size 15 --device cpu --out run"
    with subprocess.Popen([sys.executable, "-m", "plainnet", "train", photos, *flags.split()]) as job:
        while job.poll() is None and not Path("run").exists():
            time.sleep(0.0005)
        job.kill()
    assert not Path("run/result.json").exists() and resumed("run") == unbroken


def test_an_empty_folder_is_still_free_after_a_kill_in_the_middle_of_the_plan(photos, unbroken):
    Path("run").mkdir()
    Path("run/splits.json").write_text("the user's own")
    with pytest.raises(PlainnetError, match="not an empty folder"):
        train(photos, out="run")
    Path("run/.lock").touch()
    Path("run/.1234.partial").mkdir()
    assert (train(photos, out="run").run / "model.safetensors").read_bytes() == unbroken

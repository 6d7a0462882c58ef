import errno
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import plainnet
from plainnet import PlainnetError
from plainnet.training import completion
from plainnet.training.folder import RunFolder
from plainnet.training.stepper import Stepper

# Dropout, and three steps an epoch
train = partial(plainnet.train, arch="alexnet_cifar", width=0.25, epochs=3, batch_size=15, device="cpu")


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return (train(photos, out=tmp_path_factory.mktemp("unbroken"), quiet=True).run / "model.safetensors").read_bytes()


def during_step(monkeypatch, number, action):
    step, calls = Stepper._find_gradients, iter(range(1, 999))

    def disturbed(*arguments):
        if next(calls) == number:
            action()
        return step(*arguments)

    monkeypatch.setattr(Stepper, "_find_gradients", disturbed)


def saved_at(run):
    _, history, partway = RunFolder(Path(run)).read_checkpoint()
    return len(history), partway.steps


def resumed(run, **settings):
    return (plainnet.resume(run, **settings).run / "model.safetensors").read_bytes()


@pytest.fixture
def usual_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize(
    ("number", "ending", "step", "place"),
    [(signal.SIGINT, KeyboardInterrupt, 2, (0, 2)), (signal.SIGTERM, SystemExit, 6, (1, 3))],
)
def test_a_signal_saves_the_step_and_prints_how_to_go_on(
    photos, unbroken, usual_ctrl_c, monkeypatch, capsys, number, ending, step, place
):
    before = signal.getsignal(number)
    during_step(monkeypatch, step, lambda: signal.raise_signal(number))
    with pytest.raises(ending):
        train(photos, out="my run")
    assert "plainnet resume 'my run'" in capsys.readouterr().err and signal.getsignal(number) is before
    assert saved_at("my run") == place and resumed("my run") == unbroken


def test_long_epochs_are_saved_by_the_clock(photos, unbroken, monkeypatch):
    monkeypatch.setattr(completion, "_SECONDS_BETWEEN_SAVES", -1)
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

"""Real torchrun jobs, on this machine's loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from samples import make_images, write_folders

import plainnet

# Without batch norm and dropout. 43 training images make batches of 15, 14 and 14, and 4 a pass splits each share.
SETTINGS = {"arch": "alexnet_cifar", "width": 0.25, "dropout": 0, "recipe": "classic", "batch_size": 15}
SETTINGS |= {"images_per_pass": 4, "colour_noise": 0.1, "precision": "exact", "device": "cpu", "epochs": 2}

SCRIPT = """
import json, pathlib, sys
import plainnet
from plainnet import cli, processes
from plainnet.model import infer

infer._MOST_IMAGES_PER_BATCH = 2
with processes.joined():
    plainnet.train(sys.argv[1], out="two", **json.loads(sys.argv[2]))
    plainnet.train(sys.argv[1], out="tuned", width=0.25, epochs=3, mirror=True, device="cpu")
    plainnet.train(sys.argv[1], out="head", weights="tuned", head_only=True, device="cpu")
    score = plainnet.evaluate("two", "odd", report="report.html", device="cpu")
    for command in ("predict two odd --out labels.csv", "features two odd --layer fc7 --out maps"):
        cli.app([*command.split(), "--device", "cpu"], standalone_mode=False)
    try:
        plainnet.train(sys.argv[1], out="two")
    except plainnet.PlainnetError as error:
        with open(f"saw-{processes.world().rank}.json", "w") as file:
            json.dump([score, str(error)], file)
assert not any("gloo" in file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm"))
"""


# It is stopped inside an epoch, at a step where no layer joins or finishes.
STOPPED_SCRIPT = """
import contextlib, signal, sys
import plainnet
from plainnet import processes
from plainnet.training.train import Trainer

options = {"arch": "vgg16_cifar", "width": 0.125, "epochs": 4, "photos": True, "device": "cpu"}
step = Trainer.step

def stopping(self, *arguments):
    if self.steps_done() == 9:
        signal.raise_signal(signal.SIGINT)
    return step(self, *arguments)

signal.signal(signal.SIGINT, signal.default_int_handler)
with processes.joined():
    plainnet.train(sys.argv[1], out="whole", **options)
    Trainer.step = stopping
    with contextlib.suppress(KeyboardInterrupt):
        plainnet.train(sys.argv[1], out="broken", **options)
    plainnet.resume("broken")
"""


def torchrun(count, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", count, *arguments]
    command[3:3] = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "error::FutureWarning",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), text=True, env=environment, **pipes)


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def assert_same_weights(*runs):
    first, second = (safetensors.torch.load_file(Path(run, "model.safetensors")) for run in runs)
    assert max((first[name] - second[name]).norm() / first[name].norm() for name in first) < 1e-3


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv, which PyTorch for Windows is built without")
def test_two_processes_do_the_work_of_one(photos):
    write_folders(Path("odd"), *make_images(7, seed=5))
    Path("odd/green/broken.png").write_bytes(b"")
    Path("job.py").write_text(SCRIPT)
    job = torchrun(2, "job.py", photos, json.dumps(SETTINGS))
    one = plainnet.train(photos, out="one", **SETTINGS)
    _, said = job.communicate(timeout=300)
    assert job.returncode == 0, said
    assert said.count("Epoch 2/2") == 1 and "in 2 processes" in said and "Warning: Skipped 1 of 8" in said

    two = plainnet.load("two")
    torch.testing.assert_close(two.net.state_dict(), one.net.state_dict(), rtol=1e-4, atol=1e-5)
    assert two.provenance.curves["train_top1"] == one.provenance.curves["train_top1"]
    assert plainnet.resume("tuned").result.top1 == plainnet.resume("head").result.top1 == 1

    alone = plainnet.evaluate(two, "odd")
    (first, second) = (json.loads(Path(f"saw-{n}.json").read_text()) for n in "01")
    assert first == second and "already holds a run" in first[1]
    assert (first[0]["images"], first[0]["top1"], first[0]["auc"]) == (7, alone["top1"], alone["auc"])
    paths = [prediction["path"] for prediction in two.predict("odd")]
    assert [line.split(",")[0] for line in Path("labels.csv").read_text().splitlines()[1:]] == paths
    assert Path("maps/paths.txt").read_text().splitlines() == paths
    np.testing.assert_allclose(np.load("maps/fc7.npy"), two.features(paths, "fc7")["fc7"], rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv, which PyTorch for Windows is built without")
def test_three_processes_resume_a_layer_schedule_bit_for_bit(photos):
    Path("job.py").write_text(STOPPED_SCRIPT)
    job = torchrun(3, "job.py", photos)
    _, said = job.communicate(timeout=300)
    assert job.returncode == 0 and "Resuming after epoch 3 and 1 step" in said, said
    assert Path("whole/model.safetensors").read_bytes() == Path("broken/model.safetensors").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")
def test_killing_one_ends_the_job_and_another_number_finishes_it(photos):
    settings = SETTINGS | {"epochs": 12, "learning_rate": 0.001}
    job = torchrun(2, "-m", "plainnet", "train", photos, "--out", "run", *flags(settings))
    while job.poll() is None and not Path("run/history.csv").exists():
        time.sleep(0.005)
    os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-1]), signal.SIGKILL)
    job.communicate(timeout=120)
    assert job.returncode != 0 and not Path("run/result.json").exists()

    job = torchrun(3, "-m", "plainnet", "resume", "run", "--json")
    plainnet.train(photos, out="whole", **settings)
    printed, said = job.communicate(timeout=300)
    assert job.returncode == 0 and "Resuming" in said, said
    assert json.loads(printed)["images"] == 12
    assert_same_weights("whole", "run")

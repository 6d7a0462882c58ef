"""Only a file of plainnet's own making is replaced."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from samples import skip_unless_it_can_export, snapshot

import plainnet

WRITERS = {
    "out.csv": "predict {run} {photo} --out out.csv",
    "one.csv": "predict {run} {photo} --top 1 --out one.csv",
    "out.png": "explain {run} {photo} --out out.png",
    "out.html": "evaluate {run} --data {data} --report out.html",
    "out.predictions.csv": "evaluate {run} --data {data} --report out.html",
    "out.onnx": "export {run} out.onnx",
    "comparison.csv": "compare {data} --vary width=0.125,0.25 --epochs 1 --seeds 1 --out .",
    "comparison.png": "compare {data} --vary width=0.125,0.25 --epochs 1 --seeds 1 --out .",
}


@pytest.fixture
def write(command, trained, photos):
    places = {"run": trained.run, "data": photos, "photo": photos / "red" / "000.png"}
    return lambda name: command(*(word.format(**places) for word in WRITERS[name].split()))


@pytest.mark.parametrize("name", WRITERS)
def test_the_users_file_stays_and_our_own_is_replaced(write, photos, name):
    skip_unless_it_can_export(name)
    picture = (photos / "green" / "001.png").read_bytes()
    Path(name).write_bytes(picture if name.endswith("png") else b"path,label,probability\r\na.png,cat,1\r\n")
    before = snapshot(".")
    code, _, said = write(name)
    assert code == 2 and f"{name} is already there" in said and snapshot(".") == before
    Path(name).write_bytes(b"")  # as tempfile leaves it
    assert [write(name)[0] for _ in "12"] == [0, 0] and Path(name).stat().st_size


def test_predictions_that_someone_corrected_are_theirs(write):
    write("out.csv")
    corrected = Path("out.csv").read_bytes().replace(b",red,", b",rose,")
    Path("out.csv").write_bytes(corrected)
    assert write("out.csv")[0] == 2 and Path("out.csv").read_bytes() == corrected


def test_a_table_from_another_machine_is_known_by_its_header(write):
    write("out.csv")
    Path("out.csv").rename("one.csv")
    assert write("one.csv")[0] == 0


def test_a_model_replaces_only_a_model(trained):
    save_file({"weight": torch.ones(3)}, "theirs.safetensors")
    shutil.copytree(trained.run, "run")
    for name in ("theirs.safetensors", "run/checkpoint.safetensors", "run/settings.json", "run"):
        with pytest.raises(plainnet.PlainnetError, match="already there"):
            trained.save(name)
    trained.save("run/model.safetensors")
    assert plainnet.load("run").classes == trained.classes


def test_a_reader_that_stops_early_does_not_cost_the_table(trained, photos):
    command = [sys.executable, "-m", "plainnet", "predict", trained.run, photos, "--json", "--out", "all.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.close()
        job.stderr.close()
    assert job.returncode == 0 and len(Path("all.csv").read_text().splitlines()) == 61

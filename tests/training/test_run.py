import csv
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from samples import make_images, snapshot, write_cifar_binary, write_folders

import plainnet
from plainnet import PlainnetError
from plainnet.training import fitted
from plainnet.training.run_folder import RunFolder
from plainnet.training.train import Trainer

train = partial(plainnet.train, device="cpu", quiet=True)


def history(run):
    rows = csv.DictReader(Path(run, "history.csv").read_text().splitlines())
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def same_weights(*runs):
    first, second = (safetensors.torch.load_file(Path(run, "model.safetensors")) for run in runs)
    return all(torch.equal(first[name], second[name]) for name in first)


def stop_at(monkeypatch, owner, method, call):
    """Interrupt the `call`th call of a method, before it does anything."""
    original = getattr(owner, method)
    calls = iter(range(1, 99))

    def interrupted(*args, **kwargs):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, interrupted)


def test_a_run_folder_records_everything(trained, photos):
    assert trained.result.top1 == 1.0 and [row["epoch"] for row in history(trained.run)] == ["1", "2", "3"]
    settings, splits = (json.loads((trained.run / name).read_text()) for name in ("settings.json", "splits.json"))
    assert (settings["data"], settings["recipe"]["augmentation"]["mirror"]) == (str(photos.resolve()), "never")
    assert {name: len(rows) for name, rows in splits["rows"].items()} == {"train": 43, "validation": 5, "test": 12}


def test_the_callers_state_is_left_alone(photos):
    before = torch.get_rng_state(), torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    with torch.no_grad():
        model = train(photos, epochs=1, threads=1)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (torch.get_num_threads(), torch.backends.cudnn.allow_tf32) == before[1:]
    assert all(parameter.requires_grad for parameter in model.net.parameters())


@pytest.mark.parametrize(
    ("owner", "method", "call"),
    [(Trainer, "run_epoch", 1), (Trainer, "validate", 2), (RunFolder, "write_history", 3), (fitted, "score", 1)],
)
def test_a_resumed_run_equals_an_unbroken_one(trained, photos, monkeypatch, owner, method, call):
    stop_at(monkeypatch, owner, method, call)
    with pytest.raises(KeyboardInterrupt):
        train(photos, epochs=3, out="broken")
    assert plainnet.resume("broken").result == trained.result
    assert history("broken") == history(trained.run)
    assert Path("broken/model.safetensors").read_bytes() == (trained.run / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "classic", "learning_rate": 0.01},
        {"recipe": "paper", "scale": (36, 48)},
        {"recipe": "tuned", "arch": "alexnet_cifar"},
    ],
    ids=str,
)
def test_the_other_recipes_learn_and_resume(photos, monkeypatch, settings):
    options = {"epochs": 4, "batch_size": 15, "width": 0.25, **settings}
    train(photos, out="whole", **options)
    assert float(history("whole")[-1]["train_loss"]) < float(history("whole")[0]["train_loss"]) * 0.8
    stop_at(monkeypatch, Trainer, "run_epoch", 3)
    with pytest.raises(KeyboardInterrupt):
        train(photos, out="broken", **options)
    plainnet.resume("broken")
    assert same_weights("whole", "broken")


def test_resume_checks_the_data(photos, monkeypatch):
    stop_at(monkeypatch, Trainer, "run_epoch", 1)
    with pytest.raises(KeyboardInterrupt):
        train(shutil.copytree(photos, "data"), epochs=1, out="run")
    Path("data/red/000.png").rename("data/blue/000.png")
    with pytest.raises(PlainnetError, match="not the data that this run began on"):
        plainnet.resume("run")
    assert plainnet.resume("run", data=photos).result.images == 12


def test_resuming_a_finished_run_changes_nothing(trained):
    before = snapshot(trained.run)
    assert plainnet.resume(trained.run).result == trained.result and snapshot(trained.run) == before


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_state(photos, monkeypatch):
    run_epoch = Trainer.run_epoch

    def poisoned(self, advance):
        if self.history:
            self.model.net.features[4].weight.data[0, 0, 1, 1] = torch.nan
        return run_epoch(self, advance)

    monkeypatch.setattr(Trainer, "run_epoch", poisoned)
    with pytest.raises(PlainnetError, match=r"diverged in epoch 2.*NaN.*after epoch 1.*--learning-rate"):
        train(photos, epochs=3, out="run")
    assert len(history("run")) == 1 and not Path("run/result.json").exists()
    assert all(tensor.isfinite().all() for tensor in plainnet.load("run").net.state_dict().values())


def test_a_rate_far_too_high_is_reported(photos):
    with pytest.raises(PlainnetError, match="diverged"):
        train(photos, recipe="classic", learning_rate=1e20, batch_size=8, epochs=2)


@pytest.mark.parametrize(("images", "batch_size"), [(9, 4), (3, 500), (3, 2)])
def test_an_odd_last_image_and_a_set_smaller_than_a_batch_both_train(tmp_path, images, batch_size):
    data = write_cifar_binary(tmp_path / "data", make_images(images), make_images(1, seed=1))
    model = train(data, epochs=1, batch_size=batch_size, validation=0)
    assert model.result.images == 1 and 0 < float(history(model.run)[0]["train_loss"]) < 5


def test_a_second_run_never_overwrites_the_first(photos, tmp_path):
    first = train(photos, epochs=1).run
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("keep")
    before = snapshot(tmp_path)
    for taken in (first, "notes", "notes/mine.txt"):
        with pytest.raises(PlainnetError, match="Choose another --out"):
            train(photos, epochs=1, out=taken)
    assert snapshot(tmp_path) == before
    assert train(photos, epochs=1, seed=1).run != first and snapshot(tmp_path).items() > before.items()


def test_two_commands_cannot_share_a_run(photos):
    Path("run").mkdir()
    with RunFolder(Path("run")).locked(), pytest.raises(PlainnetError, match="Another command"):
        train(photos, out="run")


def test_test_data_never_steers_a_run(tmp_path, monkeypatch):
    scored = []
    score = fitted.score
    monkeypatch.setattr(fitted, "score", lambda *args, **kwargs: scored.append(args) or score(*args, **kwargs))
    images, labels = make_images(9, seed=1)
    for name, test in (("honest", (images, labels)), ("scrambled", (255 - images[:5], labels[1:6]))):
        train(write_cifar_binary(tmp_path / "data" / name, make_images(30), test), epochs=2, out=name)
    assert same_weights("honest", "scrambled") and history("honest") == history("scrambled")
    assert len(scored) == 2


def test_a_validation_folder_is_reported_when_there_is_no_test(tmp_path):
    write_folders(tmp_path / "data" / "train", *make_images(12))
    write_folders(tmp_path / "data" / "val", *make_images(5, seed=1))
    result = train("data", epochs=1).result
    assert (result.split, result.images) == ("validation", 5)


@pytest.mark.parametrize(
    "mistake",
    [{"epochs": 0}, {"seed": -1}, {"batch_size": 1}, {"learning_rate": float("nan")}, {"validation": 2}, {"threads": 0}]
    + [{"shift": 32}, {"cutout": -1}, {"colour_noise": 2}, {"colour_jitter": float("nan")}]
    + [{name: "nonsense"} for name in ("arch", "recipe", "device", "precision")],
)
def test_a_bad_setting_is_named_before_anything_is_written(photos, tmp_path, mistake):
    with pytest.raises(PlainnetError, match=next(iter(mistake))):
        train(photos, **mistake)
    assert snapshot(tmp_path) == {}


def test_a_bad_image_is_named_skipped_and_counted(trained, photos, capsys):
    Path(shutil.copytree(photos, "data"), "red", "bad.png").write_bytes((photos / "red/000.png").read_bytes()[:999])
    model = plainnet.train("data", epochs=3, device="cpu")
    said = capsys.readouterr().err
    assert said.index("bad.png") < said.index("red (20)") < said.index("Expected time") < said.index("Epoch 1/")
    assert model.result.skipped == 1 and "bad.png" in (model.run / "report.html").read_text()
    assert same_weights(model.run, trained.run)


def test_a_test_folder_that_copies_the_training_one_gives_a_training_score(tmp_path):
    for split in ("train", "test"):
        write_folders(tmp_path / "data" / split, *make_images(6))
    assert train("data", epochs=1, validation=0).result.split == "train"


def test_a_bare_script_needs_no_guard(photos):
    Path("script.py").write_text(f"import plainnet\nprint(plainnet.train({str(photos)!r}, epochs=1).result.images)")
    spawning = "import multiprocessing, runpy; multiprocessing.set_start_method('spawn'); runpy.run_path('script.py')"
    assert subprocess.run([sys.executable, "-c", spawning], capture_output=True, text=True).stdout == "12\n"


def test_digits_are_learnt():
    assert train("digits", epochs=2).result.top1 > 0.95


def split_of(model):
    return json.loads((model.run / "splits.json").read_text())["rows"]


def test_a_recorded_split_is_held_out_again_whatever_the_seed(trained, photos):
    trained.save("alone.safetensors")
    brief = partial(train, epochs=1, width=0.125, seed=7, split="alone.safetensors")
    assert split_of(brief(photos)) == split_of(trained)

    write_folders(Path(shutil.copytree(photos, "grown")), *make_images(6, seed=3), ["red/new", "green/new", "blue/new"])
    grown = brief("grown")
    assert (grown.provenance.split.test, len(split_of(grown)["train"])) == (trained.provenance.split.test, 43 + 6)
    with pytest.raises(PlainnetError, match="none of the test images"):
        brief(write_folders(Path("other"), *make_images(30, seed=9)))

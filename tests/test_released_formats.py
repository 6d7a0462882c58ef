"""Files that a release wrote, which every later one must open. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits

import plainnet

FORMAT_1 = Path(__file__).parent / "format_1"


def test_a_model_file_gives_the_answers_that_it_gave():
    model = plainnet.load(FORMAT_1 / "finished")
    expected = json.loads((FORMAT_1 / "predictions.json").read_text())
    for found, then in zip(model.predict(list(load_digits().images[:5] / 16), top=2), expected, strict=True):
        assert found["top"] == [pytest.approx(guess, abs=1e-4) for guess in then["top"]]
    assert len(model.provenance.curves["train_loss"]) == 6


def test_a_finished_run_gives_its_score_on_the_images_that_it_held_out():
    result = plainnet.resume(FORMAT_1 / "finished").result
    score = plainnet.evaluate(FORMAT_1 / "finished", "digits")
    assert (score["images"], score["top1"]) == (result.images, pytest.approx(result.top1, abs=0.003))


def test_a_stopped_run_goes_on():
    before = (FORMAT_1 / "stopped" / "history.csv").read_text()
    model = plainnet.resume(shutil.copytree(FORMAT_1 / "stopped", "run"))
    assert Path("run/history.csv").read_text().startswith(before) and model.provenance.epochs_done == 6
    assert model.result.top1 == pytest.approx(plainnet.resume(FORMAT_1 / "finished").result.top1, abs=0.05)


def test_a_newer_format_is_refused_by_name():
    save_file(
        load_file(FORMAT_1 / "finished/model.safetensors"), "new.safetensors", {"plainnet": '{"format_version": 3}'}
    )
    Path(shutil.copytree(FORMAT_1 / "stopped", "run"), "settings.json").write_text('{"format_version": 3}')
    for call, name in ((plainnet.load, "new.safetensors"), (plainnet.resume, "run")):
        with pytest.raises(plainnet.PlainnetError, match=f"{name}.* is in format 3.*Upgrade"):
            call(name)


def test_its_split_is_held_out_again():
    model = plainnet.train("digits", split=FORMAT_1 / "finished", seed=9, epochs=1, width=0.125, quiet=True)
    then, now = (json.loads((run / "splits.json").read_text())["rows"] for run in (FORMAT_1 / "finished", model.run))
    assert (now["test"], now["validation"]) == (then["test"], then["validation"])


def test_it_is_saved_again_in_format_2():
    old = plainnet.load(FORMAT_1 / "finished")
    old.save("new.safetensors")
    new = plainnet.load("new.safetensors")
    assert b'"format_version\\": 2' in Path("new.safetensors").read_bytes()
    assert (new.provenance, new.net.describe()) == (old.provenance, old.net.describe())
    assert plainnet.evaluate(new, "digits") == plainnet.evaluate(old, "digits")

"""Tags and measurements, through every command."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import skip_unless_it_can_export

import plainnet
from plainnet import PlainnetError
from plainnet.training.train import Trainer

SCRATCH = {"arch": "vgg11_cifar", "width": 0.125, "epochs": 6, "quiet": True}
LABELS = {"multilabel": ["red", "green"], "regression": ["mass", "age"]}


def write_table(side, count=90):
    """Red and green are each bright or dark. The measurements follow them, in units of their own."""
    random = np.random.default_rng(0)
    levels = random.uniform(0, 30, (count, 3)) + 90 * (is_bright := random.random((count, 3)) < 0.4)
    Path("data").mkdir()
    lines = ["file,red,green,mass,age"]
    for row, (level, tags) in enumerate(zip(levels, is_bright.astype(int), strict=True)):
        Image.fromarray((random.integers(0, 128, (side, side, 3)) + level).astype(np.uint8)).save(f"data/{row}.png")
        lines.append(f"{row}.png,{tags[0]},{tags[1]},{5000 + 40 * level[0]},{level[1] / 1000}")
    Path("data/labels.csv").write_text("\n".join(lines))
    return list(csv.DictReader(lines))


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize(
    ("side", "settings"), [(32, SCRATCH), (72, {}), (72, {"epochs": 2})], ids=["scratch", "pass", "tuned"]
)
def test_it_is_learnt_scored_predicted_and_explained(public, command, task, side, settings):
    truth = write_table(side)
    model = plainnet.train("data", label=LABELS[task], **settings)
    score = json.loads(command("evaluate", model.run, "--data", "data", "--json", "--report", "again.html")[1])
    figure = model.task.headline
    assert model.task.name == task and score[figure] == getattr(model.result, figure) > 0.8
    assert score[f"{figure}_interval"][0] <= score[figure] <= score[f"{figure}_interval"][1]
    assert "95% interval" in command("evaluate", model.run, "--data", "data")[1]
    predictions = plainnet.load(model.run).predict([f"data/{row['file']}" for row in truth])
    if task == "multilabel":
        tags = [sorted(tag for tag in LABELS[task] if row[tag] == "1") for row in truth]
        assert np.mean([each["tags"] == own for each, own in zip(predictions, tags, strict=True)]) > 0.85
    else:
        errors = [each["values"]["mass"] - float(row["mass"]) for each, row in zip(predictions, truth, strict=True)]
        assert np.abs(errors).mean() < 700 and "top" not in predictions[0]
        with pytest.raises(PlainnetError, match="gives values"):
            model.probabilities("data/0.png")
    assert command("predict", model.run, "data", "--out", "out.csv")[0] == 0
    drawn = json.loads(command("explain", model.run, "data/0.png", "--class", LABELS[task][1], "--json")[1])
    assert drawn["label"] == LABELS[task][1] and model.task.output in drawn


@pytest.mark.parametrize("task", LABELS)
def test_it_resumes_and_its_unfinished_model_is_in_the_labels_units(monkeypatch, task):
    write_table(32)
    plainnet.train("data", label=LABELS[task], out="whole", **SCRATCH)

    def interrupted(self, advance, run_epoch=Trainer.run_epoch):
        if len(self.history) == 5:
            raise KeyboardInterrupt
        return run_epoch(self, advance)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_epoch", interrupted)
        plainnet.train("data", label=LABELS[task], out="broken", **SCRATCH)
    assert plainnet.evaluate("broken", "data")[plainnet.load("broken").task.headline] > 0.6
    table = Path("data/labels.csv")
    table.write_text(
        (text := table.read_text()).replace("\n5.png", "\nx").replace("\n6.png", "\n5.png").replace("\nx", "\n6.png")
    )
    with pytest.raises(PlainnetError, match="not the data"):
        plainnet.resume("broken")
    table.write_text(text)
    plainnet.resume("broken")
    assert Path("broken/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_a_regression_is_compared_and_exported(public):
    write_table(72, 60)
    comparison = plainnet.compare(
        "data", "head", ["pooled", "dense"], seeds=2, label="mass", head_only=True, quiet=True
    )
    assert comparison.figure == "r2" and comparison.arms[0].score > 0.8 and comparison.arms[0].top1 is None
    skip_unless_it_can_export("export")
    assert plainnet.export(plainnet.train("data", label="mass"), "net.onnx") < 1e-4


def test_the_pooled_head_also_trains_from_scratch(photos):
    assert plainnet.train(photos, head="pooled", **SCRATCH).result.top1 == 1

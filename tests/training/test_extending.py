"""What docs/architecture.md says that it takes to add an option or a task."""

import json
import sys
from dataclasses import dataclass, fields
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest
import torch
import typer
from torch.nn import functional as F

import plainnet
from plainnet.cli import app
from plainnet.tasks import TASKS
from plainnet.training.config import Config


def test_flags_keywords_and_saved_settings_are_the_declared_options(trained):
    declared = set(Config.declarations())
    commands = typer.main.get_group(app).commands
    for name in ("train", "compare"):
        assert {flag.name for flag in commands[name].params} >= declared
    assert set(plainnet.train.__signature__.parameters) == declared | {"data", "out", "quiet"}
    saved = json.loads((trained.run / "settings.json").read_text())["config"]
    assert set(saved) == {field.name for field in fields(Config)} >= declared


class BinaryCrossEntropy:
    def __init__(self, targets, outputs, balanced, device):
        pass

    def __call__(self, logits, targets, smoothing=0.0):
        return F.binary_cross_entropy_with_logits(logits, targets)

    def of_guessing(self, smoothing):
        return 0.64

    def fit_temperature(self, logits, targets):
        return 1.0


@dataclass(frozen=True, kw_only=True)
class TagScore:
    split: str
    images: int
    skipped: int
    agreement: float
    temperature: float | None = None


class Tags:
    """Unlike a class, its target is a row of floats."""

    name = "tags"
    metric = "agreement"
    metric_format = ".3f"
    Loss = BinaryCrossEntropy
    Score = TagScore

    def encode(self, dataset, rows, outputs_for):
        return torch.eye(len(dataset.classes))[outputs_for(dataset.classes)][dataset.labels[rows]]

    def is_uneven(self, dataset, rows):
        return False

    def activate(self, logits):
        return logits.sigmoid()

    def summed_metric(self, logits, targets):
        return ((logits > 0) == targets).float().mean(1).sum()

    def score(self, outputs, targets, units):
        return {"agreement": float(np.mean((outputs > 0.5) == targets))}

    def predict(self, outputs, names, wnids, top):
        return {"tags": [name for name, output in zip(names, outputs, strict=True) if output > 0.5]}

    def as_text(self, prediction):
        return " ".join(prediction["tags"])


@pytest.fixture
def tags(monkeypatch):
    monkeypatch.setitem(TASKS, "tags", Tags())
    report = SimpleNamespace(CURVE=("agreement", "Agreement", 1), table_rows=lambda *_: [], findings=lambda *_: {})
    monkeypatch.setitem(sys.modules, "plainnet.analysis.report.tags", report)
    page = '{% extends "page.html" %}{% block cards %}Agreement {{ score.agreement }}{% endblock %}'
    loaders = [jinja2.DictLoader({"tags.html": page}), jinja2.PackageLoader("plainnet.analysis.report", ".")]
    monkeypatch.setattr(jinja2, "PackageLoader", lambda *_: jinja2.ChoiceLoader(loaders))


def test_another_task_needs_only_its_class_and_its_part_of_the_report(tags, photos, command):
    model = plainnet.train(photos, task="tags", arch="alexnet_cifar", width=0.25, epochs=6, out="run", quiet=True)
    assert model.result.agreement == plainnet.evaluate("run", photos)["agreement"] == 1
    assert "validation_agreement" in (model.run / "history.csv").read_text()
    assert "Agreement 1.0" in (model.run / "report.html").read_text("utf-8")
    assert command("predict", "run", photos / "red" / "000.png")[1].endswith(": red\n")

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

import plainnet
from plainnet.analysis.report import multilabel
from plainnet.cli import app
from plainnet.tasks import TASKS, Score
from plainnet.tasks.multilabel import Multilabel
from plainnet.training.config import Config


def test_flags_keywords_and_saved_settings_are_the_declared_options(trained):
    declared = set(Config.declarations())
    commands = typer.main.get_group(app).commands
    for name in ("train", "compare"):
        assert {flag.name for flag in commands[name].params} >= declared
    assert set(plainnet.train.__signature__.parameters) == declared | {"data", "out", "quiet"}
    saved = json.loads((trained.run / "settings.json").read_text())["config"]
    assert set(saved) == {field.name for field in fields(Config)} >= declared


@dataclass(frozen=True, kw_only=True)
class AgreementScore(Score):
    agreement: float


class Tags(Multilabel):
    """Classes, learnt as tags and scored by a figure of its own."""

    name = "tags"
    metric = headline = "agreement"
    Score = AgreementScore

    def encode(self, dataset, rows, outputs_for, outputs):
        return torch.eye(outputs)[outputs_for(dataset.classes)][dataset.labels[rows]]

    def score(self, outputs, targets, groups, names, sensitivity):
        return {"agreement": float(np.mean((outputs > 0.5) == targets))}

    def as_text(self, prediction):
        return " ".join(prediction["tags"])


@pytest.fixture
def tags(monkeypatch):
    monkeypatch.setitem(TASKS, "tags", Tags())
    report = SimpleNamespace(**vars(multilabel) | {"CURVE": ("agreement", "Agreement", 1), "findings": lambda *_: {}})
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

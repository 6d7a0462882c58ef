"""What the report shows of a model that names classes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn import metrics

from plainnet.analysis.gradcam import explain_batch
from plainnet.analysis.report import figures
from plainnet.analysis.scoring import Outcomes
from plainnet.model import Model
from plainnet.options import Runtime

CURVE = "top1", "Accuracy, %", 100
"""The metric's name, its axis, and what it is multiplied by."""
_MISTAKES = 12
_MOST_CLASSES_IN_A_GRID = 25
_CONFUSED_PAIRS = 20
_MOST_PROBABILITY_COLUMNS = 100


def table_rows(model: Model, outcomes: Outcomes) -> Iterator[dict[str, object]]:
    columns = [f"p({name})" for name in model.classes if len(model.classes) <= _MOST_PROBABILITY_COLUMNS]
    for row, label, probabilities in zip(outcomes.rows, outcomes.targets, outcomes.outputs, strict=True):
        predicted = probabilities.argmax()
        yield {
            "path": outcomes.dataset.names[row],
            "label": model.classes[label],
            "predicted": model.classes[predicted],
            "correct": int(predicted == label),
            "probability": float(probabilities[predicted]),
            "label_probability": float(probabilities[label]),
        } | dict(zip(columns, map(float, probabilities), strict=False))


def findings(model: Model, outcomes: Outcomes, runtime: Runtime) -> dict[str, Any]:
    """What classes.html reads."""
    figures_by_class = by_class(outcomes.targets, outcomes.outputs)
    order = list(range(len(model.classes)))
    if len(order) > _MOST_CLASSES_IN_A_GRID:  # the weakest first, and none that never occurs
        weakest = np.argsort(figures_by_class["Recall"], kind="stable")
        order = [label for label in weakest.tolist() if not np.isnan(figures_by_class["F1"][label])]
    images = np.bincount(outcomes.targets, minlength=len(model.classes))
    shown = {"images": images, "by_class": figures_by_class, "class_order": order}
    return shown | _confusion(outcomes) | {"mistakes": _mistakes(model, outcomes, runtime)}


@np.errstate(invalid="ignore")
def by_class(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Each class against all the others. A figure with nothing to count is NaN."""
    classes = range(probabilities.shape[1])
    pairs = labels, probabilities.argmax(1)
    precision, recall, f1, images = metrics.precision_recall_fscore_support(
        *pairs, labels=classes, average=None, zero_division=np.nan
    )
    rejected, mistaken = metrics.multilabel_confusion_matrix(*pairs, labels=classes)[:, 0].T
    auc = [
        metrics.roc_auc_score(labels == label, probabilities[:, label]) if 0 < images[label] < len(labels) else math.nan
        for label in classes
    ]
    specificity = rejected / (rejected + mistaken)
    return {"Precision": precision, "Recall": recall, "Specificity": specificity, "F1": f1, "AUC": np.array(auc)}


def _confusion(outcomes: Outcomes) -> dict[str, Any]:
    classes = outcomes.outputs.shape[1]
    pairs = np.stack([outcomes.targets, outcomes.outputs.argmax(1)])
    if classes <= _MOST_CLASSES_IN_A_GRID:
        return {"grid": metrics.confusion_matrix(*pairs, labels=range(classes)).tolist()}
    (labels, guesses), counts = np.unique(pairs, axis=1, return_counts=True)  # a whole matrix may not fit in memory
    worst = [(labels[i], guesses[i], counts[i]) for i in np.argsort(-counts, kind="stable") if labels[i] != guesses[i]]
    return {
        "grid": None,
        "matrix": figures.confusion(labels, guesses, counts, classes),
        "pairs": worst[:_CONFUSED_PAIRS],
    }


def _mistakes(model: Model, outcomes: Outcomes, runtime: Runtime) -> list[dict[str, Any]]:
    """Those whose true class got the least probability."""
    predicted = outcomes.outputs.argmax(1)
    wrong = np.flatnonzero(predicted != outcomes.targets)
    worst = wrong[np.argsort(outcomes.outputs[wrong, outcomes.targets[wrong]], kind="stable")[:_MISTAKES]]
    is_there, pixels = figures.views(model.preprocessing, outcomes.dataset, outcomes.rows[worst])
    if not (worst := worst[is_there]).size:
        return []
    exact = replace(runtime, precision="exact")
    explanations = explain_batch(model, pixels[is_there], torch.from_numpy(predicted[worst]), None, exact)
    return [
        {
            "name": outcomes.dataset.names[outcomes.rows[index]],
            "label": model.classes[outcomes.targets[index]],
            "predicted": explanation.label,
            "probability": outcomes.outputs[index].max(),
            "layer": explanation.layer,
            "picture": figures.embed(explanation.picture(), "JPEG"),
        }
        for index, explanation in zip(worst, explanations, strict=True)
    ]

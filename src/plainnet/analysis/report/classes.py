"""What the report shows of a model that names classes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from plainnet.analysis.report import figures
from plainnet.analysis.scoring import Outcomes
from plainnet.model import Model
from plainnet.tasks.base import MOST_PROBABILITY_COLUMNS

CURVE = "top1", "Accuracy, %", 100
"""The metric's name, its axis, and what it is multiplied by."""
_MOST_CLASSES_IN_A_GRID = 25
_CONFUSED_PAIRS = 20


def cells(model: Model, outcomes: Outcomes) -> Iterator[dict[str, object]]:
    """For each image's row in the table."""
    columns = [f"p({name})" for name in model.classes if len(model.classes) <= MOST_PROBABILITY_COLUMNS]
    for label, probabilities in zip(outcomes.targets, outcomes.outputs, strict=True):
        predicted = probabilities.argmax()
        yield {
            "label": model.classes[label],
            "predicted": model.classes[predicted],
            "correct": int(predicted == label),
            "probability": float(probabilities[predicted]),
            "label_probability": float(probabilities[label]),
        } | dict(zip(columns, map(float, probabilities), strict=False))


def explained(outcomes: Outcomes) -> np.ndarray:
    """For each image, the output whose evidence is drawn if it is a mistake."""
    return outcomes.outputs.argmax(1)


def drawn(outcomes: Outcomes) -> list[int]:
    """The outputs that get a colour."""
    counts = np.bincount(outcomes.targets)
    return sorted(np.argsort(-counts, kind="stable")[: min(len(figures.COLOURS), np.count_nonzero(counts))].tolist())


def colours(targets: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """For the map: each image's place among `drawn`, or -1. Or else a float to shade it by."""
    places = {label: place for place, label in enumerate(drawn(outcomes))}
    return np.array([places.get(label, -1) for label in targets.tolist()])


def findings(model: Model, outcomes: Outcomes) -> dict[str, Any]:
    """What classes.html reads."""
    members = [(outcomes.targets == label, outcomes.outputs[:, label]) for label in drawn(outcomes)]
    diagnostics = figures.diagnostics(members, outcomes.score.calibration)
    return {"commonest": np.bincount(outcomes.targets).max(), "diagnostics": diagnostics} | _confusion(outcomes)


def _confusion(outcomes: Outcomes) -> dict[str, Any]:
    classes = outcomes.outputs.shape[1]
    pairs = np.stack([outcomes.targets, outcomes.outputs.argmax(1)])
    if classes <= _MOST_CLASSES_IN_A_GRID:
        from sklearn.metrics import confusion_matrix

        return {"grid": confusion_matrix(*pairs, labels=range(classes)).tolist()}
    (labels, guesses), counts = np.unique(pairs, axis=1, return_counts=True)  # a whole matrix may not fit in memory
    worst = [(labels[i], guesses[i], counts[i]) for i in np.argsort(-counts, kind="stable") if labels[i] != guesses[i]]
    return {
        "grid": None,
        "matrix": figures.confusion(labels, guesses, counts, classes),
        "pairs": worst[:_CONFUSED_PAIRS],
    }

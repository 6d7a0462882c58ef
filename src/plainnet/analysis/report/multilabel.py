"""What the report shows of a model that gives tags. Its members are those of `classes`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from plainnet.analysis.report import figures
from plainnet.analysis.scoring import Outcomes
from plainnet.model import Model
from plainnet.tasks.base import MOST_PROBABILITY_COLUMNS

CURVE = "tag_accuracy", "Tags right, %", 100


def cells(model: Model, outcomes: Outcomes) -> Iterator[dict[str, object]]:
    task = model.task
    columns = [f"p({name})" for name in model.classes if len(model.classes) <= MOST_PROBABILITY_COLUMNS]
    for target, probabilities in zip(outcomes.targets, outcomes.outputs, strict=True):
        yield {
            "label": task.describe(target, model.classes),
            "predicted": task.describe(task.decide(probabilities), model.classes),
        } | dict(zip(columns, map(float, probabilities), strict=False))


def explained(outcomes: Outcomes) -> np.ndarray:
    return abs(outcomes.outputs - outcomes.targets).argmax(1)


def drawn(outcomes: Outcomes) -> list[int]:
    """The commonest first."""
    counts = outcomes.targets.sum(0)
    return np.argsort(-counts, kind="stable")[: min(len(figures.COLOURS), np.count_nonzero(counts))].tolist()


def colours(targets: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """By the rarest of an image's tags that has a colour."""
    places = (targets[:, drawn(outcomes)] > 0) * (1 + np.arange(len(drawn(outcomes))))
    return places.max(1, initial=0) - 1


def findings(model: Model, outcomes: Outcomes) -> dict[str, Any]:
    members = [(outcomes.targets[:, tag] > 0, outcomes.outputs[:, tag]) for tag in drawn(outcomes)]
    return {"diagnostics": figures.diagnostics(members, outcomes.score.calibration)}

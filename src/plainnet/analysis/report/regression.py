"""What the report shows of a model that gives values. Its members are those of `classes`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from plainnet.analysis.report import figures
from plainnet.analysis.scoring import Outcomes
from plainnet.model import Model

CURVE = "r2", "R2", 1
MOST_DRAWN = 3


def cells(model: Model, outcomes: Outcomes) -> Iterator[dict[str, object]]:
    columns = [f"{kind}({name})" for kind in ("label", "predicted") for name in model.classes]
    for target, values in zip(outcomes.targets.tolist(), outcomes.outputs.tolist(), strict=True):
        yield dict(zip(columns, target + values, strict=True))


def explained(outcomes: Outcomes) -> np.ndarray:
    errors = abs(outcomes.outputs - outcomes.targets)
    return (errors / errors.mean(0).clip(1e-30)).argmax(1)


def drawn(outcomes: Outcomes) -> list[int]:
    return []


def colours(targets: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    return targets[:, 0]


def findings(model: Model, outcomes: Outcomes) -> dict[str, Any]:
    scatter = figures.against_truth(outcomes.targets[:, :MOST_DRAWN], outcomes.outputs[:, :MOST_DRAWN])
    return {"scatter": scatter, "scattered": model.classes[:MOST_DRAWN]}

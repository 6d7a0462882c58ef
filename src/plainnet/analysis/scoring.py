"""Run a model, or an ensemble, over rows of a data set, and score it as its task says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plainnet.analysis.protocols import choose_scales, run_protocol
from plainnet.data.dataset import CHANGED, Dataset, Skipped
from plainnet.data.survey import warn_of
from plainnet.errors import PlainnetError
from plainnet.model import Model
from plainnet.options import Runtime
from plainnet.terminal import progress


@dataclass(frozen=True)
class Outcomes:
    dataset: Dataset
    rows: np.ndarray
    """Of the data set."""
    targets: np.ndarray
    outputs: np.ndarray
    """Activated: (images, outputs)."""
    score: Any
    """The task's `Score`."""


def score(
    models: Sequence[Model],
    dataset: Dataset,
    split: str,
    rows: np.ndarray,
    runtime: Runtime,
    protocol: str = "center",
    scales: Sequence[int] | str | None = None,
) -> Outcomes:
    first = models[0]
    targets = first.task.encode(dataset, rows, first.indices).numpy()
    if any((model.task, len(model.classes)) != (first.task, len(first.classes)) for model in models):
        raise PlainnetError("The models of an ensemble must have the same classes.")
    orders = [first.indices(m.wnids if m.wnids and first.wnids else m.classes, "Another model") for m in models]
    sides = [choose_scales(model, protocol, scales) for model in models]
    outputs = np.zeros((len(rows), len(first.classes)), np.float32)
    votes = np.zeros(len(rows))
    with progress("Scoring", len(models) * len(rows)) as advance:
        for model, order, own_sides in zip(models, orders, sides, strict=True):
            for batch in run_protocol(model, dataset.select(rows), protocol, own_sides, runtime):
                if batch.rows:
                    outputs[np.ix_(batch.rows, order)] += batch.outputs.numpy() / len(models)
                    votes[batch.rows] += 1
                advance(len(batch.rows))

    kept = votes == len(models)
    if not kept.any():
        raise PlainnetError(f"All of the {split} images, such as {dataset.names[rows[0]]}, have changed or gone.")
    warn_of(lost := [Skipped(dataset.names[row], CHANGED) for row in rows[~kept]])
    if lost:
        dataset = replace(dataset, skipped=dataset.skipped + lost)
        rows, targets, outputs = (table[kept] for table in (rows, targets, outputs))
    figures = first.task.score(outputs, targets, dataset.units[rows])
    result = first.task.Score(split=split, images=len(rows), skipped=len(dataset.skipped), **figures)
    return Outcomes(dataset, rows, targets, outputs, result)

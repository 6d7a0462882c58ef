"""Run a model, or an ensemble, over rows of a data set, and score it as its task says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plainnet.analysis.protocols import choose_scales, run_protocol
from plainnet.data.dataset import CHANGED, Dataset, Skipped
from plainnet.data.splits import CROSS_VALIDATION
from plainnet.data.survey import warn_of
from plainnet.errors import PlainnetError
from plainnet.model import Model
from plainnet.options import Runtime
from plainnet.tasks import Task, intervals
from plainnet.terminal import progress

SENSITIVITY = 0.95
_SUSPECTS = 30
_MOST_GROUPS_LISTED = 1000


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
    folds: np.ndarray | None = None


def run_models(
    models: Sequence[Model],
    dataset: Dataset,
    split: str,
    rows: np.ndarray,
    runtime: Runtime,
    protocol: str = "center",
    scales: Sequence[int] | str | None = None,
) -> np.ndarray:
    """Each model's activated outputs, in the first's order: (models, images, outputs). NaN for an image that has gone.

    For the split CROSS_VALIDATION, a model gives what its folds predicted for the images that it trained on.
    """
    first = models[0]
    if any((model.task, len(model.classes)) != (first.task, len(first.classes)) for model in models):
        raise PlainnetError("The models must have the same task and the same classes.")
    orders = [first.indices(m.wnids if m.wnids and first.wnids else m.classes, "Another model") for m in models]
    sides = [choose_scales(model, protocol, scales) for model in models]
    outputs = np.full((len(models), len(rows), len(first.classes)), np.nan, np.float32)
    with progress("Scoring", len(models) * len(rows)) as advance:
        for model, order, own_sides, own in zip(models, orders, sides, outputs, strict=True):
            new = np.arange(len(rows))
            if split == CROSS_VALIDATION and (record := model.out_of_fold()):
                places = record.places(dataset)[rows]
                own[np.ix_(places >= 0, order)] = record.outputs_at(places[places >= 0], len(order))
                new = new[places < 0]
                advance(len(rows) - len(new))
            for batch in run_protocol(model, dataset.select(rows[new]), protocol, own_sides, runtime):
                if batch.rows:
                    own[np.ix_(new[batch.rows], order)] = batch.outputs.numpy()
                advance(len(batch.rows))
    return outputs


def score(
    model: Model,
    dataset: Dataset,
    split: str,
    rows: np.ndarray,
    outputs: np.ndarray,
    sensitivity: float | None = None,
    folds: np.ndarray | None = None,
) -> Outcomes:
    """`outputs` and `folds` are for those rows."""
    kept = ~np.isnan(outputs).any(1)
    if not kept.any():
        raise PlainnetError(f"All of the {split} images, such as {dataset.names[rows[0]]}, have changed or gone.")
    warn_of(lost := [Skipped(dataset.names[row], CHANGED) for row in rows[~kept]])
    if lost:
        dataset = replace(dataset, skipped=dataset.skipped + lost)
        rows = rows[kept]
        outputs = outputs[kept]
        folds = None if folds is None else folds[kept]
    task = model.task
    targets = model.targets(dataset, rows).numpy()
    groups = intervals.numbered(dataset.units[rows])
    result = task.Score(
        split=split,
        images=len(rows),
        skipped=len(dataset.skipped),
        groups=int(groups.max()) + 1,
        **task.score(outputs, targets, groups, model.classes, sensitivity or SENSITIVITY),
        by_group=_by_group(task, task.per_image(outputs, targets), groups, dataset.unit_names(rows)),
        suspects=[] if split == "train" else _suspects(model, outputs, targets, [dataset.names[row] for row in rows]),
    )
    return Outcomes(dataset, rows, targets, outputs, result, folds)


def _by_group(task: Task, values: np.ndarray, groups: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    """Of those with several images. Within one group, its images are taken as independent."""
    sizes = np.bincount(groups)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(sizes))
    means = np.bincount(groups, values) / sizes
    worst_first = np.argsort(means if task.is_more_better else -means, kind="stable")
    return [
        {"name": names[members[group][0]], "images": int(sizes[group])}
        | intervals.named(**{task.image_figure: task.mean_of(values[members[group]], np.arange(sizes[group]))})
        for group in worst_first[sizes[worst_first] > 1][:_MOST_GROUPS_LISTED]
    ]


def worst_first(task: Task, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The images whose labels the model contradicts."""
    disagreement = task.disagreement(outputs, targets)
    return np.argsort(-disagreement, kind="stable")[: np.sum(disagreement > 0)]


def _suspects(model: Model, outputs: np.ndarray, targets: np.ndarray, paths: list[str]) -> list[dict[str, Any]]:
    task = model.task
    worst = worst_first(task, outputs, targets)[:_SUSPECTS]
    return [
        {
            "path": paths[index],
            "label": task.describe(targets[index], model.classes),
            "predicted": task.describe(decided, model.classes),
        }
        for index, decided in zip(worst, task.decide(outputs[worst]), strict=True)
    ]


def paired_test(task: Task, ours: Outcomes, theirs: np.ndarray) -> dict[str, Any]:
    """`theirs` are another model's outputs for the same images. The difference is ours less theirs."""
    groups = intervals.numbered(ours.dataset.units[ours.rows])
    other = task.per_image(theirs, ours.targets)
    differences = task.per_image(ours.outputs, ours.targets) - other
    figures = {task.image_figure: task.mean_of(other, groups), "difference": intervals.mean(differences, groups)}
    chance = intervals.sign_flip_test(differences, groups)
    return {"figure": task.image_figure, **intervals.named(**figures), "p_value": chance}

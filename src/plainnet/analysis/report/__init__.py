"""The report: one self-contained HTML page, and beside it a table with a row for each image."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainnet.analysis.gradcam import explain_batch
from plainnet.analysis.metrics import Outcomes
from plainnet.analysis.report import figures
from plainnet.data.dataset import Dataset
from plainnet.data.splits import groups_in_both
from plainnet.errors import ChangedImageError
from plainnet.files import write_file
from plainnet.model import Model
from plainnet.spreadsheet import write_table
from plainnet.terminal import printable

_BATCH_SHOWN = 16
_MISTAKES, _MOST_CLASSES_IN_A_GRID, _CONFUSED_PAIRS, _MOST_LISTED = 12, 25, 20, 1000
_MOST_PROBABILITY_COLUMNS = 100


def table_beside(report: Path) -> Path:
    """Not the bare stem, which a label table may well have."""
    return report.with_name(f"{report.stem}.predictions.csv")


def write_report(
    path: Path,
    model: Model,
    outcomes: Outcomes,
    splits: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
    training_batch: Tensor | None = None,
    threads: int | None = None,
) -> None:
    """`model` is the one whose curves, filters and Grad-CAM are shown."""
    import jinja2

    write_table(table_beside(path), _rows(outcomes))
    dataset, classes, by_class = outcomes.dataset, outcomes.classes, outcomes.by_class()
    spread = outcomes.rows[np.linspace(0, len(outcomes.rows) - 1, min(_BATCH_SHOWN, len(outcomes.rows))).astype(int)]
    batch = _views(model, dataset, spread)[1] if training_batch is None else training_batch
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share: "n/a" if np.isnan(share) else f"{share:.1%}"
    environment.filters["count"] = "{:,}".format
    page = environment.get_template("page.html").render(
        model=model,
        score=outcomes.score(),
        commonest=by_class.images.max() / len(outcomes.rows),
        table=table_beside(path).name,
        split_sizes={name: len(rows) for name, rows in splits.items()},
        curves=figures.curves(model.provenance.curves) if model.provenance and model.provenance.curves else None,
        classes=classes,
        by_class=by_class,
        class_order=_class_order(by_class.recall, by_class.f1),
        **_confusion(outcomes),
        mistakes=_mistakes(model, outcomes, threads),
        filters=figures.filters(model.net),
        batch=figures.mosaic(batch[:_BATCH_SHOWN].clamp(0, 255).byte().numpy(), columns=8),
        batch_is_augmented=training_batch is not None,
        skipped=dataset.skipped,
        duplicates=_duplicates(outcomes, splits),
        shared_groups=groups_in_both(dataset, splits.get("train", outcomes.rows[:0]), outcomes.rows),
        most_listed=_MOST_LISTED,
        settings=dict(_flatten(settings)),
        versions={
            "python": platform.python_version(),
            **{n: version(n) for n in ("plainnet", "torch", "numpy", "pillow")},
        },
    )
    write_file(path, page.encode())


def _rows(outcomes: Outcomes) -> Iterator[dict[str, object]]:
    classes = outcomes.classes
    columns = [f"p({name})" for name in classes]
    for index, row in enumerate(outcomes.rows):
        probabilities, predicted = outcomes.probabilities[index], outcomes.predicted[index]
        yield {
            "path": outcomes.dataset.names[row],
            "label": classes[outcomes.labels[index]],
            "predicted": classes[predicted],
            "correct": int(outcomes.correct[index]),
            "probability": float(probabilities[predicted]),
            "label_probability": float(outcomes.label_probabilities[index]),
            **(
                dict(zip(columns, probabilities.tolist(), strict=True))
                if len(classes) <= _MOST_PROBABILITY_COLUMNS
                else {}
            ),
        }


def _class_order(recall: np.ndarray, f1: np.ndarray) -> list[int]:
    """A short list keeps the model's order. A long one starts with the weakest, and drops classes that never occur."""
    if len(recall) <= _MOST_CLASSES_IN_A_GRID:
        return list(range(len(recall)))
    return [label for label in np.argsort(recall, kind="stable").tolist() if not np.isnan(f1[label])]


def _confusion(outcomes: Outcomes) -> dict[str, Any]:
    (labels, guesses, counts), classes = outcomes.confusions(), len(outcomes.classes)
    if classes <= _MOST_CLASSES_IN_A_GRID:
        grid = np.zeros((classes, classes), int)
        grid[labels, guesses] = counts
        return {"grid": grid.tolist()}
    pairs = [(labels[i], guesses[i], counts[i]) for i in np.argsort(-counts, kind="stable") if labels[i] != guesses[i]]
    return {
        "grid": None,
        "matrix": figures.confusion(labels, guesses, counts, classes),
        "pairs": pairs[:_CONFUSED_PAIRS],
    }


def _views(model: Model, dataset: Dataset, rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Which of the images are still there, and their pixels. The others are black."""
    size = model.preprocessing.size
    is_there, pixels = np.zeros(len(rows), bool), np.zeros((len(rows), size, size, 3), np.uint8)
    for index, image in enumerate(dataset.select(rows)):
        with suppress(ChangedImageError):
            pixels[index] = model.preprocessing.view(image)
            is_there[index] = True
    return is_there, torch.from_numpy(pixels)


def _mistakes(model: Model, outcomes: Outcomes, threads: int | None) -> list[dict[str, Any]]:
    worst = outcomes.worst_mistakes(_MISTAKES)
    is_there, pixels = _views(model, outcomes.dataset, outcomes.rows[worst])
    worst, pixels = worst[is_there], pixels[is_there]
    if not worst.size:
        return []
    explanations = explain_batch(model, pixels, torch.from_numpy(outcomes.predicted[worst]), None, "exact", threads)
    return [
        {
            "name": outcomes.dataset.names[outcomes.rows[index]],
            "label": outcomes.classes[outcomes.labels[index]],
            "predicted": explanation.label,
            "probability": outcomes.probabilities[index].max(),
            "layer": explanation.layer,
            "picture": figures.embed(explanation.picture(), "JPEG"),
        }
        for index, explanation in zip(worst, explanations, strict=True)
    ]


def _duplicates(outcomes: Outcomes, splits: Mapping[str, np.ndarray]) -> list[list[tuple[str, str, str]]]:
    """The name, class and split of each copy."""
    dataset, places = outcomes.dataset, np.full(len(outcomes.dataset.images), "left out", object)
    for name, rows in splits.items():
        places[rows] = name
    return [
        [(dataset.names[row], dataset.classes[dataset.labels[row]], places[row]) for row in rows]
        for rows in dataset.duplicates()
    ]


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None and value != ():
            yield prefix + name, ", ".join(map(str, value)) if isinstance(value, tuple | list) else value

"""The report: one self-contained HTML page, and beside it a table with a row for each image.

Each task has a module and a template here, under its name, for the parts that depend on what a target is.
"""

import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from importlib.metadata import version
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from torch import Tensor

from plainnet.analysis.report import feature_map, figures
from plainnet.analysis.report.mistakes import worst_mistakes
from plainnet.analysis.scoring import SENSITIVITY, Outcomes
from plainnet.data.dataset import Dataset
from plainnet.data.findings import describe_groups, findings
from plainnet.data.splits import CROSS_VALIDATION
from plainnet.files import write_file
from plainnet.model import Model
from plainnet.options import Runtime
from plainnet.spreadsheet import write_table
from plainnet.terminal import printable

_BATCH_SHOWN = 16
_MOST_LISTED = 1000
_PLACES = ("data", ".weights", ".split", ".images")
# The folders of an absolute path that begins a text or a word.
_OTHER_FOLDERS = r"(?<![^\s(])(?:[A-Za-z]:)?[/\\]+(?:[^/\\(),]+[/\\]+)*"
_PACKAGES = ("plainnet", "torch", "numpy", "pillow")


def table_beside(report: Path) -> Path:
    """Not the bare stem, which a label table may well have."""
    return report.with_name(f"{report.stem}.predictions.csv")


def render(template: str, local: Callable[[str], str] = str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: (
            value if hasattr(value, "__html__") else printable(value)
        ),  # a macro's is escaped already
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share: "n/a" if np.isnan(share) else f"{share:.1%}"
    environment.filters["count"] = "{:,}".format
    environment.filters["local"] = local
    return environment.get_template(template).render(values)


def write_report(
    path: Path,
    model: Model,
    outcomes: Outcomes,
    splits: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
    runtime: Runtime,
    training_batch: Tensor | None = None,
    features: tuple[np.ndarray, Tensor] | None = None,
) -> None:
    """`model` is the one whose curves, filters and Grad-CAM are shown. `features` are rows, and what its head takes."""
    own = import_module(f"{__name__}.{model.task.name}")
    write_table(table_beside(path), _table_rows(outcomes, own.cells(model, outcomes)))
    dataset = outcomes.dataset
    spread = outcomes.rows[figures.spread(len(outcomes.rows), _BATCH_SHOWN)]
    batch = figures.views(model.preprocessing, dataset, spread)[1] if training_batch is None else training_batch
    mapped, values = features or feature_map.features_of(model, outcomes, runtime)
    places = feature_map.places(values)
    colours = own.colours(model.targets(dataset, mapped).numpy(), outcomes)
    history = model.provenance.curves if model.provenance and model.provenance.epochs_planned > 1 else None
    shown = {name: _last_part(value) if name.endswith(_PLACES) else value for name, value in _flatten(settings)}
    page = render(
        f"{model.task.name}.html",
        local=_without_folders(dataset),
        model=model,
        score=outcomes.score,
        table=table_beside(path).name,
        split_sizes={name: len(rows) for name, rows in splits.items() if name != CROSS_VALIDATION},
        folds=0 if outcomes.folds is None else len(np.unique(outcomes.folds)),
        sensitivity=shown.get("sensitivity") or shown.get("config.sensitivity") or SENSITIVITY,
        curves=history and figures.curves(history, own.CURVE),
        **own.findings(model, outcomes),
        legend=[
            (model.classes[index], colour) for index, colour in zip(own.drawn(outcomes), figures.COLOURS, strict=False)
        ],
        mistakes=worst_mistakes(model, outcomes, own.explained(outcomes), runtime),
        map=places is not None and figures.scatter(places, colours),
        mapped=len(mapped),
        filters=figures.filters(model.net),
        batch=figures.mosaic(batch[:_BATCH_SHOWN].clamp(0, 255).byte().numpy(), columns=8),
        batch_is_augmented=training_batch is not None,
        skipped=dataset.skipped,
        duplicates=_duplicates(model, dataset, splits),
        findings=[each for each in findings(dataset) if each.kind not in ("unreadable", "copies")],
        groups=describe_groups(dataset),
        most_listed=_MOST_LISTED,
        settings=shown,
        versions={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
    )
    write_file(path, page.encode())


def _table_rows(outcomes: Outcomes, cells: Iterable[dict[str, object]]) -> Iterator[dict[str, object]]:
    groups = outcomes.dataset.unit_names(outcomes.rows)
    folds = [""] * len(groups) if outcomes.folds is None else (outcomes.folds + 1).tolist()
    for row, own, group, fold in zip(outcomes.rows, cells, groups, folds, strict=True):
        yield {"path": outcomes.dataset.names[row], **own, "group": group, "fold": fold}


def _last_part(path: str) -> str:
    return PureWindowsPath(path).name  # which takes either slash


def _without_folders(dataset: Dataset) -> Callable[[str], str]:
    """A report is shared, and a path tells of its owner's machine. One within the data keeps its place there."""
    root = Path(dataset.location)
    root = root if root.is_dir() else root.parent
    tops = {Path(name).parent for name in dataset.names if not name.startswith(f"{root}{os.sep}")}
    known = sorted({root, *(top.parent for top in tops)}, key=lambda folder: -len(str(folder)))
    starts = [re.escape(f"{folder}{os.sep}") for folder in known[:_MOST_LISTED] if folder.is_absolute() and folder.name]
    pattern = re.compile("|".join([*starts, _OTHER_FOLDERS]))
    return lambda text: pattern.sub("", text)


def _duplicates(model: Model, dataset: Dataset, splits: Mapping[str, np.ndarray]) -> list[list[tuple[str, str, str]]]:
    """The name, label and split of each copy."""
    places = np.full(len(dataset.images), "left out", object)
    for name, rows in splits.items():
        places[rows] = name
    targets = dataset.labels if dataset.targets is None else dataset.targets
    return [
        [(dataset.names[row], model.task.describe(targets[row], dataset.classes), places[row]) for row in rows]
        for rows in dataset.duplicates()
    ]


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None and value != ():
            yield prefix + name, ", ".join(map(str, value)) if isinstance(value, tuple | list) else value

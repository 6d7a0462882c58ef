"""The report: one self-contained HTML page, and beside it a table with a row for each image.

Each task has a module and a template here, under its name, for the parts that depend on what a target is.
"""

import platform
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from plainnet.analysis.report import figures
from plainnet.analysis.scoring import Outcomes
from plainnet.data.findings import describe_groups, findings
from plainnet.files import write_file
from plainnet.model import Model
from plainnet.options import Runtime
from plainnet.spreadsheet import write_table
from plainnet.terminal import printable

_BATCH_SHOWN = 16
_MOST_LISTED = 1000
_PACKAGES = ("plainnet", "torch", "numpy", "pillow")


def table_beside(report: Path) -> Path:
    """Not the bare stem, which a label table may well have."""
    return report.with_name(f"{report.stem}.predictions.csv")


def render(template: str, **values: Any) -> str:
    import jinja2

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
    return environment.get_template(template).render(values)


def write_report(
    path: Path,
    model: Model,
    outcomes: Outcomes,
    splits: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
    runtime: Runtime,
    training_batch: Tensor | None = None,
) -> None:
    """`model` is the one whose curves, filters and Grad-CAM are shown."""
    own = import_module(f"{__name__}.{model.task.name}")
    write_table(table_beside(path), own.table_rows(model, outcomes))
    dataset = outcomes.dataset
    spread = outcomes.rows[np.linspace(0, len(outcomes.rows) - 1, min(_BATCH_SHOWN, len(outcomes.rows))).astype(int)]
    batch = figures.views(model.preprocessing, dataset, spread)[1] if training_batch is None else training_batch
    page = render(
        f"{model.task.name}.html",
        model=model,
        score=outcomes.score,
        table=table_beside(path).name,
        split_sizes={name: len(rows) for name, rows in splits.items()},
        curves=model.provenance and model.provenance.curves and figures.curves(model.provenance.curves, own.CURVE),
        **own.findings(model, outcomes, runtime),
        filters=figures.filters(model.net),
        batch=figures.mosaic(batch[:_BATCH_SHOWN].clamp(0, 255).byte().numpy(), columns=8),
        batch_is_augmented=training_batch is not None,
        skipped=dataset.skipped,
        duplicates=_duplicates(outcomes, splits),
        findings=[each for each in findings(dataset) if each.kind not in ("unreadable", "copies")],
        groups=describe_groups(dataset),
        most_listed=_MOST_LISTED,
        settings=dict(_flatten(settings)),
        versions={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
    )
    write_file(path, page.encode())


def _duplicates(outcomes: Outcomes, splits: Mapping[str, np.ndarray]) -> list[list[tuple[str, str, str]]]:
    """The name, class and split of each copy."""
    dataset = outcomes.dataset
    places = np.full(len(outcomes.dataset.images), "left out", object)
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

"""What `train` would read from DATA, and what is wrong with it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from plainnet.analysis.report import figures, render
from plainnet.arguments import type_checked
from plainnet.data.dataset import UNSPLIT, Dataset, Finding
from plainnet.data.findings import describe_groups, findings
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.reading import KINDS_OF_TARGET, Reading
from plainnet.data.sources import DataSource, locate, read_dataset
from plainnet.data.splits import CROSS_VALIDATION, FOLDS, NEVER_HELD_OUT, make_folds, make_splits
from plainnet.errors import PlainnetError, check_choice
from plainnet.files import write_file
from plainnet.options import Runtime
from plainnet.outputs import output_path
from plainnet.runtime import computing
from plainnet.terminal import muted, silenced

_MOST_FILES_LISTED = 100
_SAMPLES = 8
_MOST_ROWS = 40


@Reading.as_keywords
@type_checked()
def inspect(
    data: DataSource,
    *,
    out: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """The task, classes, splits, groups and findings of `data`. `out` names an HTML sheet of sample images to write."""
    reading = Reading.from_keywords(options).reading()
    check_choice("task", reading.task or "classes", KINDS_OF_TARGET)
    sheet = None if out is None else output_path(out, ".html", "--out")
    with silenced(quiet), computing(Runtime(threads=threads)):
        dataset = read_dataset(locate(data), reading)
        found = findings(dataset)
        try:
            with muted(True):
                splits = _default_splits(dataset)
        except PlainnetError as error:
            splits = {}
            found.append(Finding("cannot train", str(error)))
        if (
            splits
            and (leaving := np.setdiff1d(np.arange(len(dataset.images)), np.concatenate([*splits.values()]))).size
        ):
            message = f"Copies or group mates of held-out images, and so left out of training: {len(leaving):,}."
            found.append(Finding("leak", message, [dataset.names[row] for row in leaving]))
        facts = {
            "data": dataset.location,
            "task": dataset.task,
            "images": len(dataset.images),
            **_targets(dataset),
            "splits": {name: len(rows) for name, rows in dataset.splits.items() if name != UNSPLIT},
            "train_would_use": {name: len(rows) for name, rows in splits.items()},
            "groups": len(np.unique(dataset.units)),
            "grouped_by": list(dataset.groups),
            "notes": list(filter(None, [*dataset.notes, describe_groups(dataset)])),
            "findings": [
                {"kind": kind, "message": message, "count": len(files), "files": list(files[:_MOST_FILES_LISTED])}
                for kind, message, files in found
            ],
        }
        if sheet is not None:
            _write_sheet(sheet, dataset, reading, facts)
        return facts


def _targets(dataset: Dataset) -> dict[str, Any]:
    if dataset.targets is None or dataset.task != "regression":
        return {"classes": dataset.counts()}
    columns = zip(dataset.classes, dataset.targets.T.astype(float), strict=True)
    ranges = {
        name: {"min": own.min().item(), "mean": own.mean().item(), "max": own.max().item()} for name, own in columns
    }
    return {"classes": {}, "values": ranges}


def _default_splits(dataset: Dataset) -> dict[str, np.ndarray]:
    if not dataset.suits_public_weights():
        return make_splits(dataset, seed=0)
    splits = make_splits(dataset, seed=0, validation_share=0, test_share=0)
    if len(splits) > 1:
        return splits
    is_held = make_folds(dataset, rows := splits["train"], FOLDS, seed=0) != NEVER_HELD_OUT
    return {CROSS_VALIDATION: rows[is_held]} | ({} if is_held.all() else {"train": rows[~is_held]})


def _write_sheet(path: Path, dataset: Dataset, reading: Reading, facts: dict[str, Any]) -> None:
    preprocessing = Preprocessing(size=96, pad=True, levels=dataset.levels(), clips=True).read_as(reading)

    def strip(rows: np.ndarray) -> str:
        spread = rows[figures.spread(len(rows), _SAMPLES)]
        return figures.mosaic(figures.views(preprocessing, dataset, spread)[1].numpy(), _SAMPLES)

    members = {}
    for label, name in enumerate(dataset.classes[:_MOST_ROWS]):
        if dataset.targets is not None and dataset.task == "regression":
            members[f"{name}, from least to greatest"] = np.argsort(dataset.targets[:, label], kind="stable")
        else:
            members[name] = np.flatnonzero(
                dataset.labels == label if dataset.targets is None else dataset.targets[:, label]
            )
    samples = {name: strip(rows) for name, rows in members.items() if len(rows)}
    copies = [strip(rows) for rows in dataset.duplicates()[:_SAMPLES]]
    write_file(path, render("sheet.html", facts=facts, samples=samples, copies=copies).encode())

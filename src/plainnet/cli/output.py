"""Results, for people or as JSON on stdout, or as a table in a file."""

import csv
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plainnet.errors import PlainnetError
from plainnet.files import replacing
from plainnet.terminal import printable, say

if TYPE_CHECKING:
    from plainnet.model.model import Prediction
    from plainnet.training.run import TrainedModel


def show_score(score: Mapping[str, Any], as_json: bool) -> None:
    text = "{split}: top-1 {top1:.2%}, top-5 {top5:.2%} on {images:,} images".format_map(score)
    print(json.dumps(score) if as_json else text)


def show_run(model: "TrainedModel", as_json: bool) -> None:
    say(f"The model is in {model.run}")
    show_score({**asdict(model.result), "run": str(model.run)}, as_json)


def show_predictions(predictions: Iterable["Prediction"], table: Path | None, as_json: bool) -> None:
    if table is not None:
        _write_table(predictions, table, as_json)
        return
    for prediction in predictions:
        guesses = ", ".join(f"{guess['label']} ({guess['probability']:.1%})" for guess in prediction["top"])
        print(json.dumps(prediction) if as_json else printable(f"{prediction['path']}: {guesses}"))


def _write_table(predictions: Iterable["Prediction"], path: Path, as_json: bool) -> None:
    if path.suffix.lower() != ".csv":  # so that a slip cannot replace an image or a model
        raise PlainnetError(f"--out must end in .csv, and {path} does not.")
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        table = csv.writer(file)
        for row, prediction in enumerate(predictions):
            cells: dict[str, object] = {"path": _as_text(str(prediction["path"]))}
            for rank, guess in enumerate(prediction["top"], start=1):
                suffix = f"_{rank}" if rank > 1 else ""
                cells[f"label{suffix}"] = _as_text(guess["label"])
                cells[f"probability{suffix}"] = f"{guess['probability']:.6g}"
            table.writerows([cells.values()] if row else [cells.keys(), cells.values()])
            if as_json:
                print(json.dumps(prediction))
    say(f"Wrote {path}")


def _as_text(cell: str) -> str:
    """An apostrophe stops a spreadsheet from taking a name for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell

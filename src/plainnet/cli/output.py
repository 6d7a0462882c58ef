"""Results, for people or as JSON on stdout, or as a table in a file."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plainnet.spreadsheet import write_table
from plainnet.terminal import abridged, print_if_open, printable, say, so_many

if TYPE_CHECKING:
    from plainnet.analysis.gradcam import Explanation
    from plainnet.model.model import Prediction
    from plainnet.tasks import Task
    from plainnet.training.run_folder import TrainedModel


def show_inspection(facts: Mapping[str, Any], sheet: Path | None, as_json: bool) -> None:
    def counts(sizes: Mapping[str, int]) -> str:
        return abridged([f"{name} ({size:,})" for name, size in sizes.items()], 30)

    ranges = [f"{name} from {own['min']:g} to {own['max']:g}" for name, own in facts.get("values", {}).items()]
    lines = [
        f"{so_many(facts['images'], 'image')}. Task: {facts['task']}",
        f"Values: {abridged(ranges)}" if ranges else f"{len(facts['classes']):,} classes: {counts(facts['classes'])}",
        *facts["notes"],
        f"Declared splits: {counts(facts['splits']) or 'none'}",
        f"train would use: {counts(facts['train_would_use']) or 'nothing'}",
        f"Findings: {len(facts['findings']) or 'none'}",
        *(f"- {finding['message']}" for finding in facts["findings"]),
    ]
    print(json.dumps(facts) if as_json else "\n".join(map(printable, lines)))
    if sheet is not None:
        say(f"Sample images, and the files of each finding, are in {sheet}")


def show_score(facts: Mapping[str, Any], score: Any, as_json: bool) -> None:
    skipped = f"; files skipped: {score.skipped:,}" if score.skipped else ""
    print(json.dumps(facts) if as_json else f"{score}{skipped}")


def show_run(model: "TrainedModel", as_json: bool) -> None:
    say(f"The model and its report are in {model.run}")
    show_score({**asdict(model.result), "run": str(model.run)}, model.result, as_json)


def show_predictions(task: "Task", predictions: Iterable["Prediction"], table: Path | None, as_json: bool) -> None:
    def row(prediction: "Prediction") -> dict[str, object]:
        if as_json:
            print_if_open(json.dumps(prediction), sys.stdout)
        return {"path": prediction["path"]} | task.as_cells(prediction)

    if table is not None:
        write_table(table, map(row, predictions))
        say(f"Wrote {table}")
        return
    for each in predictions:
        print(json.dumps(each) if as_json else printable(f"{each['path']}: {task.as_text(each)}"), flush=True)


def show_explanation(explanation: "Explanation", picture: Path, as_json: bool) -> None:
    facts = {name: getattr(explanation, name) for name in ("label", "index", "probability", "layer")}
    text = "{label} ({probability:.1%}): the evidence in {layer} is drawn in {out}".format(**facts, out=picture)
    print(json.dumps({**facts, "out": str(picture)}) if as_json else printable(text))


def show_features(shapes: Mapping[str, tuple[int, ...]], folder: Path, as_json: bool) -> None:
    lines = (printable(f"{folder / layer}.npy: {' x '.join(map(str, shape))}") for layer, shape in shapes.items())
    print(json.dumps({"out": str(folder), "layers": shapes}) if as_json else "\n".join(lines))


def show_export(file: Path, error: float, as_json: bool) -> None:
    text = f"Wrote {file}. ONNX Runtime's logits are within {error:.0e} of PyTorch's."
    print(json.dumps({"out": str(file), "relative_error": error}) if as_json else printable(text))

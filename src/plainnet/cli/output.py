"""Results, for people or as JSON on stdout, or as a table in a file."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plainnet.spreadsheet import write_table
from plainnet.terminal import print_if_open, printable, say

if TYPE_CHECKING:
    from plainnet.analysis.gradcam import Explanation
    from plainnet.model.model import Prediction
    from plainnet.training.run import TrainedModel


def show_score(score: Mapping[str, Any], as_json: bool) -> None:
    text = "{split}: top-1 {top1:.2%}, top-5 {top5:.2%} on {images:,} images"
    if score["balanced_top1"] is not None:
        text += " (top-1's 95% interval {top1_interval[0]:.1%} to {top1_interval[1]:.1%}; balanced {balanced_top1:.2%})"
    if score["skipped"]:
        text += "; files skipped: {skipped:,}"
    print(json.dumps(score) if as_json else text.format_map(score))


def show_run(model: "TrainedModel", as_json: bool) -> None:
    say(f"The model and its report are in {model.run}")
    show_score({**asdict(model.result), "run": str(model.run)}, as_json)


def show_predictions(predictions: Iterable["Prediction"], table: Path | None, as_json: bool) -> None:
    if table is not None:
        write_table(table, (_row(prediction, as_json) for prediction in predictions))
        say(f"Wrote {table}")
        return
    for prediction in predictions:
        guesses = ", ".join(f"{guess['label']} ({guess['probability']:.1%})" for guess in prediction["top"])
        print(json.dumps(prediction) if as_json else printable(f"{prediction['path']}: {guesses}"), flush=True)


def _row(prediction: "Prediction", also_as_json: bool) -> dict[str, object]:
    if also_as_json:
        print_if_open(json.dumps(prediction), sys.stdout)
    cells: dict[str, object] = {"path": prediction["path"]}
    for rank, guess in enumerate(prediction["top"], start=1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells[f"label{suffix}"], cells[f"probability{suffix}"] = guess["label"], guess["probability"]
    return cells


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

"""Results, for people or as JSON on stdout, or as a table in a file."""

import json
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plainnet.spreadsheet import write_table
from plainnet.terminal import abridged, print_if_open, printable, say, so_many

if TYPE_CHECKING:
    from plainnet.analysis.gradcam import Explanation
    from plainnet.model.model import Model, Prediction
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


def show_score(facts: Mapping[str, Any], task: "Task", as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts))
        return
    score = task.Score(**{name: value for name, value in facts.items() if name not in ("run", "against")})
    print(f"{score}" + (f"; files skipped: {score.skipped:,}" if score.skipped else ""))
    if test := facts.get("against"):
        interval = " ({:+.4g} to {:+.4g})".format(*test["difference_interval"]) if test["difference_interval"] else ""
        other = f"The other model's {test['figure']} is {test[test['figure']]:.4g}"
        print(f"{other}. This one's differs by {test['difference']:+.4g}{interval}; p = {test['p_value']:.2g}")


def show_run(model: "TrainedModel", as_json: bool) -> None:
    say(f"The model and its report are in {model.run}")
    show_score({**asdict(model.result), "run": str(model.run)}, model.task, as_json)


def show_predictions(model: "Model", predictions: Iterable["Prediction"], table: Path | None, as_json: bool) -> None:
    def by_class(prediction: "Prediction") -> dict[str, float]:
        return {
            f"p({name})": each for name, each in zip(model.classes, prediction.get("probabilities", ()), strict=False)
        }

    def row(prediction: "Prediction") -> dict[str, object]:
        if as_json:
            print_if_open(json.dumps(prediction), sys.stdout)
        flag = {"unfamiliar": int(prediction["unfamiliar"])} if "unfamiliar" in prediction else {}
        return {"path": prediction["path"]} | model.task.as_cells(prediction) | flag | by_class(prediction)

    def line(prediction: "Prediction") -> str:
        text = ", ".join(f"{name} {each:.4f}" for name, each in by_class(prediction).items())
        flag = " [unlike the training images]" if prediction.get("unfamiliar") else ""
        return printable(f"{prediction['path']}: {text or model.task.as_text(prediction)}{flag}")

    if table is not None:
        write_table(table, map(row, predictions))
        say(f"Wrote {table}")
        return
    for each in predictions:
        print(json.dumps(each) if as_json else line(each), flush=True)


def show_explanation(explanation: "Explanation", picture: Path, as_json: bool) -> None:
    names = ("path", "label", "index", "probability", "value", "layer")
    facts = {name: value for name in names if (value := getattr(explanation, name)) is not None}
    output = f"{explanation.probability:.1%}" if explanation.value is None else f"{explanation.value:.5g}"
    text = f"{explanation.label} ({output}): the evidence in {explanation.layer} is drawn in {picture}"
    print_if_open(json.dumps({**facts, "out": str(picture)}) if as_json else printable(text), sys.stdout)


def show_similar(results: Iterable[Mapping[str, Any]], as_json: bool) -> None:
    for result in results:
        nearest = (f"  {each['distance']:.4g}  {each['path'] or each['index']}" for each in result["nearest"])
        print(json.dumps(result) if as_json else "\n".join(map(printable, [f"{result['path']}:", *nearest])))


def show_distances(metric: str, pairs: Iterable[dict[str, Any]], table: Path | None, as_json: bool) -> None:
    """With JSON, stdout has only the pairs."""
    import numpy as np

    from plainnet.tasks import intervals

    values = []

    def shown(pair: dict[str, Any]) -> dict[str, Any]:
        values.append(pair["distance"])
        if as_json or table is None:
            print_if_open(
                json.dumps(pair) if as_json else printable("{distance:.5f}  {a}  {b}".format_map(pair)), sys.stdout
            )
        return pair

    if table is None:
        deque(map(shown, pairs), 0)
    else:
        write_table(table, map(shown, pairs))
        say(f"Wrote {table}")
    if len(values) > 1 or table is not None:
        mean, low, high, _ = intervals.mean(np.array(values), np.arange(len(values)))
        interval = f" (95% interval {max(0, low):.4f} to {high:.4f})" * (len(values) > 1)
        (say if as_json else print)(f"Mean {metric} of {so_many(len(values), 'pair')}: {mean:.4f}{interval}")


def show_features(shapes: Mapping[str, tuple[int, ...]], folder: Path, as_json: bool) -> None:
    lines = (printable(f"{folder / layer}.npy: {' x '.join(map(str, shape))}") for layer, shape in shapes.items())
    print(json.dumps({"out": str(folder), "layers": shapes}) if as_json else "\n".join(lines))


def show_export(file: Path, error: float, as_json: bool) -> None:
    text = f"Wrote {file}. ONNX Runtime's logits are within {error:.0e} of PyTorch's."
    print(json.dumps({"out": str(file), "relative_error": error}) if as_json else printable(text))

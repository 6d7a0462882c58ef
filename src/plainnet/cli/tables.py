"""The tables of `plainnet summary` and `plainnet compare`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from plainnet.nets.architectures import ARCHITECTURES, WITH_PUBLIC_WEIGHTS
from plainnet.nets.layers import unroll
from plainnet.nets.summary import Summary, summarise
from plainnet.terminal import printable, say

if TYPE_CHECKING:
    from plainnet.training.experiments import Comparison


def show_architectures(as_json: bool) -> None:
    rows = []
    for name, architecture in ARCHITECTURES.items():
        totals = summarise(unroll(architecture, architecture.classes), architecture.size)
        rows.append((name, totals.size, totals.parameters, totals.multiply_adds, name in WITH_PUBLIC_WEIGHTS))
    if as_json:
        keys = ("architecture", "size", "parameters", "multiply_adds", "public_weights")
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in rows]))
        return
    headings = ("Architecture", "Input", "Parameters", "Multiply-adds", "Public weights")
    _print_table(headings, [(*row[:-1], "ImageNet" if row[-1] else "") for row in rows])


def show_summary(name: str, summary: Summary, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"architecture": name, **asdict(summary)}))
        return
    print(f"{name}, for one image of {summary.size} x {summary.size} (the minimum is {summary.minimum_size})\n")
    rows = [
        (row.name, " x ".join(map(str, row.shape)), row.parameters or "", row.multiply_adds or "", row.receptive_field)
        for row in summary.layers
    ]
    total = ("Total", "", summary.parameters, summary.multiply_adds, "")
    _print_table(("Layer", "Output", "Parameters", "Multiply-adds", "Receptive field"), [*rows, total])
    print(f"\nNeurons: {summary.neurons:,}")
    weights = summary.parameter_bytes / 1e6
    outputs = summary.activation_bytes / 1e6
    print(f"Memory in float32: {weights:,.1f} MB of parameters, {outputs:,.1f} MB of layer outputs for each image")


def show_comparison(comparison: "Comparison", as_json: bool) -> None:
    say(f"The table and the plot are in {comparison.folder}")
    if as_json:
        print(json.dumps({**asdict(comparison), "folder": str(comparison.folder)}))
        return

    def points(form: str, value: float | None, spread: float | None) -> str:
        return (
            "" if value is None else format(100 * value, form) + ("" if spread is None else f" +- {100 * spread:.2f}")
        )

    rows = [
        (
            printable(arm.value),
            points(".2f", arm.score, arm.deviation),
            points("+.2f", arm.difference, arm.margin),
            arm.verdict,
        )
        for arm in comparison.arms
    ]
    figure = "" if comparison.figure == "top1" else f" {comparison.figure}"
    _print_table((comparison.setting, f"Validation{figure} % (+- sd)", "Difference (95%)", "Verdict"), rows)


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in (headings, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *rest in cells:
        print("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip())

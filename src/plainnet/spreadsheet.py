"""Write a CSV file in which users' names stay text."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path

from plainnet.files import replacing
from plainnet.outputs import remember_table


def write_table(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Stream `rows` under a header made of the first one's keys."""
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        table = csv.writer(file)
        for index, row in enumerate(rows):
            if index == 0:
                table.writerow(map(_cell, row))
            table.writerow(map(_cell, row.values()))
    remember_table(path)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # An apostrophe stops a spreadsheet from taking a name for a formula.
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value

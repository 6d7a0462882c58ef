"""A CSV or TSV table with a path and a label for each image, and optionally its split and its group."""

import csv
import io
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Listing, list_named
from plainnet.data.images import name_of
from plainnet.data.known import bare
from plainnet.data.tree import File, content_of
from plainnet.errors import PlainnetError

SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_IMAGE_WORDS = ("file", "image", "img", "photo", "picture")
_OWNERS = ("patient", "subject", "participant", "specimen")
_HEADINGS = {  # for each column, its spellings from the likeliest down
    "path": ("path", *(word + end for end in ("path", "", "name", "file", "filename") for word in _IMAGE_WORDS)),
    "label": (
        "label",
        "wnid",
        "class",
        "classname",
        "category",
        "target",
        "labels",
        "classlabel",
        "species",
        "diagnosis",
    ),
    "split": ("split", "set", "subset", "partition"),
    "group": (*(word + end for word in ("group", *_OWNERS) for end in ("", "id")),),
}
_MOST_ROWS_ABOVE_THE_HEADER = 20


def read_file(table: Path) -> Listing:
    return read(table, lambda name: path if (path := table.parent / name).is_file() else None)


def read(table: File, find: Callable[[str], File | None]) -> Listing:
    """`find` gives the file at a path relative to the table."""
    found: dict[File, tuple[str, str, str]] = {}
    for line, cells in _rows(table):
        place = f"Line {line} of {name_of(table)}"
        path = cells["path"].replace("\\", "/")
        if blank := next((column for column, cell in cells.items() if not cell), None):
            raise PlainnetError(f"{place} has no {blank}. Fill it in, or delete the line.")
        # macOS spells accents in two code points, and a spreadsheet in one.
        file = find(path) or find(unicodedata.normalize("NFC", path)) or find(unicodedata.normalize("NFD", path))
        if file is None:
            cure = "It is another computer's path. Make it" if PureWindowsPath(path).drive else "Paths are"
            raise PlainnetError(
                f"{place} names {cells['path']}, but there is no file there. {cure} relative to the table."
            )
        split = SPLIT_SPELLINGS.get(cells["split"].lower()) if "split" in cells else UNSPLIT
        if split is None:
            raise PlainnetError(f"{place} has the split {cells['split']!r}. Use train, val or test.")
        label, group = (unicodedata.normalize("NFC", " ".join(cells.get(c, "").split())) for c in ("label", "group"))
        if found.setdefault(file, (label, split, group)) != (label, split, group):
            raise PlainnetError(f"{place} lists {cells['path']} again, with another label, split or group. Keep one.")
    if not found:
        raise PlainnetError(f"{name_of(table)} lists no images.")
    listing = list_named([(file, label, split) for file, (label, split, _) in found.items()])
    groups = np.array([group.casefold() for *_, group in found.values()])
    return replace(listing, groups=groups if groups[0] else None)


def is_label_table(file: File) -> bool:
    if not file.name.lower().endswith(SUFFIXES):
        return False
    return _find_header(content_of(file)[: 1 << 16].decode("utf-8-sig", "replace")) is not None


def _rows(table: File) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and known cells of each row."""
    name = name_of(table)
    try:
        text = content_of(table).decode("utf-8-sig")
        if (start := _find_header(text)) is None:
            cure = "Add one, such as: path,label"
            raise PlainnetError(f"{name} has no header row that names a path column and a label column. {cure}.")
        separator, header_line, header = start
        rows = _reader(text, separator)
        columns = _columns(header)
        for column, index in columns.items():
            if list(map(bare, header)).count(bare(header[index])) > 1:
                raise PlainnetError(f"{name} has two {column} columns, both called {header[index]!r}. Keep one.")
        for row in rows:
            cells = [cell.replace("\0", "").strip() for cell in row] + [""] * (len(header) - len(row))
            if rows.line_num <= header_line or row == header or not any(cells):
                continue
            if any(cells[len(header) :]):
                raise PlainnetError(f"Line {rows.line_num} of {name} has more cells than its header.")
            if any("\n" in cells[index] for index in columns.values()):
                raise PlainnetError(
                    f"A cell that ends on line {rows.line_num} of {name} spans lines. Check its quotes."
                )
            yield rows.line_num, {column: cells[index] for column, index in columns.items()}
    except (UnicodeDecodeError, csv.Error) as error:
        raise PlainnetError(f"Cannot read {name} ({error}). Save it as CSV in UTF-8.") from error


def _reader(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)


def _find_header(text: str) -> tuple[str, int, list[str]] | None:
    """The separator under which a header appears, that header's last line, and its cells."""
    for separator in ",;\t|":
        rows = _reader(text[: 1 << 16], separator)
        for _, header in zip(range(_MOST_ROWS_ABOVE_THE_HEADER), rows, strict=False):
            if _columns(header).keys() >= {"path", "label"}:
                return separator, rows.line_num, header
    return None


def _columns(header: list[str]) -> dict[str, int]:
    headings = list(map(bare, header))
    return {
        column: headings.index(present[0])
        for column, spellings in _HEADINGS.items()
        if (present := [spelling for spelling in spellings if spelling in headings])
    }

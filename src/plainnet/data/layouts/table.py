"""A CSV or TSV table with a path and a label for each image, and optionally its split."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Dataset, Part, join_parts
from plainnet.errors import PlainnetError

SUFFIXES = (".csv", ".tsv", ".txt")
_HEADINGS = {  # for each column, its spellings from the likeliest down
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img"),
    "label": ("label", "wnid", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset"),
}
_MOST_ROWS_ABOVE_THE_HEADER = 20


def read(table: Path) -> Dataset:
    found: dict[Path, tuple[str, str]] = {}
    for line, cells in _rows(table):
        place = f"Line {line} of {table}"
        if blank := next((column for column, cell in cells.items() if not cell), None):
            raise PlainnetError(f"{place} has no {blank}. Fill it in, or delete the line.")
        path = table.parent / cells["path"].replace("\\", "/")
        if not path.is_file():
            raise PlainnetError(f"{place} names {cells['path']}, but there is no file {path}.")
        split = SPLIT_SPELLINGS.get(cells["split"].lower()) if "split" in cells else UNSPLIT
        if split is None:
            raise PlainnetError(f"{place} has the split {cells['split']!r}. Use train, val or test.")
        entry = split, unicodedata.normalize("NFC", cells["label"])
        if found.setdefault(path, entry) != entry:
            raise PlainnetError(f"{place} lists {cells['path']} again, with another label or split. Keep one.")
    if not found:
        raise PlainnetError(f"{table} lists no images.")
    labels = {name: label for label, name in enumerate(sorted({name for _, name in found.values()}))}
    return join_parts(
        list(labels), (Part(str(table), split, [path], [labels[name]]) for path, (split, name) in found.items())
    )


def _rows(table: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and known cells of each row. The separator is the one under which a header appears."""
    try:
        text = table.read_text(encoding="utf-8-sig")
        for separator in ",;\t|":
            rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            for _, header in zip(range(_MOST_ROWS_ABOVE_THE_HEADER), rows, strict=False):
                if (columns := _columns(header)).keys() >= {"path", "label"}:
                    for row in rows:
                        cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
                        if any(cells[len(header) :]):
                            raise PlainnetError(f"Line {rows.line_num} of {table} has more cells than its header.")
                        if any(cells) and row != header:
                            yield rows.line_num, {column: cells[index] for column, index in columns.items()}
                    return
    except (UnicodeDecodeError, csv.Error) as error:
        raise PlainnetError(f"Cannot read {table} ({error}). Save it as CSV in UTF-8.") from error
    raise PlainnetError(f"{table} has no header row that names a path column and a label column. Add one: path,label.")


def _columns(header: list[str]) -> dict[str, int]:
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return {
        column: headings.index(present[0])
        for column, spellings in _HEADINGS.items()
        if (present := [spelling for spelling in spellings if spelling in headings])
    }

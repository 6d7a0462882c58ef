"""Read a label table by what it holds: the path column is the one that names images, and the header lies above it."""

import codecs
import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any

from plainnet.data.images import name_of
from plainnet.data.layouts.lookup import Finder, choose_file, has_image_suffix
from plainnet.data.names import as_number, identity, split_of, words
from plainnet.data.reading import Reading
from plainnet.data.tree import File, check_unpacked_size, content_of
from plainnet.errors import PlainnetError
from plainnet.terminal import warn

_TEXTS = (".csv", ".tsv", ".txt", ".lst")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*_TEXTS, *_WORKBOOKS, ".jsonl", ".ndjson", ".json", ".parquet")
TAG_SEPARATOR = "\x1f"
"""Between the items of a cell that was a list."""
_SEPARATORS = ",;\t| "
_SAMPLED_ROWS = 300
_MOST_ROWS_ABOVE_THE_DATA = 50
_MOST_COLUMNS = 20_000
_PATH_WORDS = {"path", "file", "filename", "filepath", "image", "img", "photo", "picture"}
_OTHER_PICTURES = {"mask", "seg", "segmentation", "label", "depth", "thumb", "thumbnail", "gt", "annotation"}
_NAME_THEN_CELLS = re.compile(r"(.+?\.(?:jpe?g|png|tiff?|bmp|gif|webp|dcm))(?:\s+(.*))?", re.IGNORECASE)
Rows = list[list[str]]


@dataclass
class Table:
    name: str
    headings: list[str]
    """Empty strings if it has no header."""
    columns: list[Sequence[str]]
    path_column: int = -1
    keys: list[str | None] = field(default_factory=list)
    """The image that each row names, if it is there."""
    first_line: int = 1
    split: str | None = None
    """The one that its sheet, its file or its folder is named for."""

    def column(self, name: str) -> int | None:
        """By heading, or else by number from 1."""
        for headings in (self.headings, [identity(heading) for heading in self.headings]):
            for spelling in (name, identity(name)):
                if headings.count(spelling) == 1 and spelling:
                    return headings.index(spelling)
        return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(self.columns) else None

    def title(self, column: int) -> str:
        return self.headings[column] or f"column {column + 1}"

    def describe(self) -> str:
        """Its columns, with examples."""
        shown = []
        for index, (heading, cells) in enumerate(islice(zip(self.headings, self.columns, strict=True), 30)):
            examples = (cell[:40] for cell in islice(filter(None, dict.fromkeys(cells[:_SAMPLED_ROWS])), 3))
            shown.append(f"{index + 1}{f' {heading!r}' * bool(heading)} ({', '.join(examples)})")
        return "; ".join(shown) + ("; ..." if len(self.columns) > len(shown) else "")


def cell_text(value: Any) -> str:
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return "".join(f"{cell_text(item)}{TAG_SEPARATOR}" for item in value) or TAG_SEPARATOR
    if isinstance(value, dict):  # Hugging Face's image, held by its path
        return cell_text(value.get("path"))
    if isinstance(value, float) and value.is_integer():  # as workbooks hold every number
        return str(int(value))
    return "" if value is None else str(value).strip()


def read_tables(file: File, folder: str, finder: Finder, reading: Reading, is_given: bool) -> list[Table]:
    """One for each sheet that names images from `folder`. Unless the file `is_given`, it need not be a table."""
    name = name_of(file)
    suffix = name[name.rfind(".") :].lower()
    try:
        check_unpacked_size(name, len(file.content) if hasattr(file, "content") else file.stat().st_size)
        if suffix in _TEXTS:
            sheets = [_split_text(name, content_of(file), folder, finder)]
        else:
            sheets = list(_workbook(name, content_of(file)) if suffix in _WORKBOOKS else _records(name, file, suffix))
    except _Unreadable as error:
        if not is_given and not error.names_images:
            if suffix not in (".txt", ".json"):
                warn(f"{name} cannot be read ({error.reason}), so any labels or groups in it are not used.")
            return []
        raise PlainnetError(f"Cannot read {name} ({error.reason}). Save it as CSV in UTF-8.") from error
    tables = [table for table in sheets if name_files(table, folder, finder, reading, is_given)]
    for table in tables:
        names = [table.name.removeprefix(name), file.name.rpartition("/")[2], folder.rpartition("/")[2]]
        table.split = next(filter(None, map(split_of, names)), None)
        check_text(table, table.path_column)
        if suffix in _TEXTS and any(table.headings):
            _check_width(table)
    if is_given and not tables:
        raise no_files_named(max(sheets, key=lambda table: len(table.columns), default=Table(name, [], [])), reading)
    return tables


def _check_width(table: Table) -> None:
    """A separator inside a cell would shift the rest of its row."""
    width = max(index for index, heading in enumerate(table.headings) if heading) + 1
    for cells in table.columns[width:]:
        if (row := next((row for row, cell in enumerate(cells) if cell and table.keys[row]), None)) is not None:
            raise PlainnetError(f"Line {table.first_line + row} of {table.name} has more cells than its header.")


def check_text(table: Table, column: int) -> None:
    """Only the columns that are used need be sound."""
    cells = table.columns[column]
    for mark, problem in (
        ("\ufffd", "is not in UTF-8. Save it as CSV in UTF-8"),
        ("\n", "spans lines. Check its quotes"),
    ):
        if mark in "".join(cells):
            line = table.first_line + next(row for row, cell in enumerate(cells) if mark in cell)
            raise PlainnetError(f"A cell on line {line} of {table.name} {problem}.")


def images_in(table: Table, finder: Finder) -> list[File]:
    """One for each row that names any, whether it is there or not."""
    cells = table.columns[table.path_column]
    return finder.files(key or cell for key, cell in zip(table.keys, cells, strict=True) if cell)


def no_files_named(table: Table, reading: Reading) -> PlainnetError:
    if not any(map(any, table.columns)):
        return PlainnetError(f"{table.name} lists no images.")
    return PlainnetError(
        f"No column of {table.name} names images that are in {reading.images or 'its folder'}. "
        f"It has: {table.describe()}. Say where the images are with --images FOLDER."
        + " If names look wrong, save it as CSV in UTF-8."
        * ("\ufffd" in table.describe())
    )


class _Unreadable(Exception):
    def __init__(self, reason: object, names_images: bool = False) -> None:
        self.reason = reason
        self.names_images = names_images


def _from_rows(name: str, rows: Rows) -> Table:
    widths = Counter(map(len, rows))
    if max(widths, default=0) > _MOST_COLUMNS or max(widths, default=0) * len(rows) > 20 * sum(map(len, rows)) + 9999:
        raise _Unreadable("a row has far too many cells")
    columns: list[Sequence[str]] = [list(map(str.strip, cells)) for cells in zip_longest(*rows, fillvalue="")]
    return Table(name, [""] * len(columns), columns)


def _split_text(name: str, content: bytes, folder: str, finder: Finder) -> Table:
    """At the separator under which most cells name images."""
    lines = content[: 1 << 18].decode("utf-8-sig", "replace").replace("\0", "").splitlines()[:_SAMPLED_ROWS]
    samples = {}
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            samples[separator] = _parse(lines, separator)

    def merit(separator: str, search: bool = False) -> tuple[float, bool]:
        rows = samples[separator]
        cells = list({cell.strip() for row in rows for cell in row[:50]})
        named = [finder.ending_in(cell, 99) for cell in cells] if search else finder.beside(folder, cells)
        hits = {cell for cell, found in zip(cells, named, strict=True) if found}
        is_table = 2 * sum(len(row) > 1 for row in rows) > len(rows)
        return len(hits) * (1 if is_table else 0.5), is_table

    best = max(samples, key=merit, default=",")
    names_images = bool(samples and merit(best)[0])
    if samples and not names_images:
        best = max(samples, key=lambda separator: merit(separator, search=True))
        names_images = bool(merit(best, search=True)[0])
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _Unreadable("it is in UTF-16", names_images)
    try:
        return _from_rows(
            name, _parse(io.StringIO(content.decode("utf-8-sig", "replace").replace("\0", ""), newline=None), best)
        )
    except csv.Error as error:
        raise _Unreadable(error, names_images) from error


def _parse(lines: Any, separator: str) -> Rows:
    if separator != " ":
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    matches = ((line, _NAME_THEN_CELLS.fullmatch(line.strip())) for line in lines)  # a name may hold spaces
    return [
        [m[1], *(m[2] or "").split()] if m and not m[1].split()[0].isdigit() else line.split() for line, m in matches
    ]


def _workbook(name: str, content: bytes) -> Iterator[Table]:
    from python_calamine import CalamineWorkbook

    try:
        if zipfile.is_zipfile(io.BytesIO(content)):
            check_unpacked_size(name, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        tells_merges = not name.lower().endswith(".ods")
        for title in book.sheet_names:
            sheet = book.get_sheet_by_name(title, load_merged_cells=tells_merges)
            rows = [list(map(cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
            for (top, column), (bottom, _) in sheet.merged_cell_ranges if tells_merges else []:
                for row in rows[top + 1 : bottom + 1]:  # a patient or a label that is written once for several rows
                    row[column : column + 1] = rows[top][column : column + 1]
            yield _from_rows(f"{name}, sheet {title}" if len(book.sheet_names) > 1 else name, rows)
    except (PlainnetError, KeyboardInterrupt, _Unreadable):
        raise
    except BaseException as error:  # on a damaged file its Rust may panic, which is no Exception
        raise _Unreadable(error) from error


def _records(name: str, file: File, suffix: str) -> Iterator[Table]:
    import pyarrow.parquet

    try:
        if suffix == ".parquet":
            found = pyarrow.parquet.read_table(pyarrow.BufferReader(content_of(file))).to_pydict()
        else:
            text = content_of(file).decode("utf-8-sig")
            records = (
                json.loads(text)
                if suffix == ".json"
                else [json.loads(line) for line in text.split("\n") if line.strip()]
            )
            if isinstance(records, dict):
                records = [
                    {"file": key, **(own if isinstance(own, dict) else {"label": own})} for key, own in records.items()
                ]
            headings = dict.fromkeys(heading for record in records for heading in record)
            if len(headings) > _MOST_COLUMNS or len(headings) * len(records) > 20 * sum(map(len, records)) + 9999:
                raise ValueError("its records have little in common")
            found = {heading: [record.get(heading) for record in records] for heading in headings}
        yield Table(name, list(map(str, found)), [list(map(cell_text, values)) for values in found.values()])
    except (ValueError, TypeError, AttributeError, RecursionError, OSError, pyarrow.ArrowException) as error:
        raise _Unreadable(error, names_images=name.lower().endswith("metadata.jsonl")) from error


def name_files(table: Table, folder: str, finder: Finder, reading: Reading, is_given: bool = True) -> bool:
    """Set the table's path column, its header and its keys. False if no column names images."""
    step = max(1, len(table.columns[0]) // _SAMPLED_ROWS) if table.columns else 1
    samples = [[cell for cell in dict.fromkeys(cells[::step]) if cell] for cells in table.columns]
    found = {index: finder.beside(folder, cells) for index, cells in enumerate(samples)}
    direct = {index for index, keys in found.items() if 2 * sum(map(bool, keys)) >= len(keys) > 0}
    drops = (
        {} if direct and reading.path is None else {i: finder.folders_to_drop(cells) for i, cells in enumerate(samples)}
    )
    named: dict[int, list[Any]] = {index: finder.beside(folder, table.columns[index]) for index in direct}
    for index, dropped in drops.items():
        if dropped is not None and index not in direct and not _is_hopeless(table.columns[index]):
            named[index] = finder.search(table.columns[index], dropped)
    if not named:
        return False

    counts = {index: len({key if index in direct else key[0] for key in keys if key}) for index, keys in named.items()}
    likeliest = max(counts, key=counts.__getitem__)
    cells = table.columns[likeliest]
    may_be_chance = not is_given and not any(map(has_image_suffix, samples[likeliest]))
    if may_be_chance and 10 * counts[likeliest] < min(len(set(cells)), len(finder.images), 100):
        return False
    start = _take_header(table, likeliest, named[likeliest])
    table.path_column = column = _choose_path_column(table, counts, named, reading)
    table.keys = named[column][start:]
    if column not in direct:
        table.keys = [
            None if not keys else keys[0] if len(keys) == 1 else _choose(table, row, keys, folder)
            for row, keys in enumerate(named[column][start:])
        ]
    return True


def _is_hopeless(cells: Sequence[str]) -> bool:
    """Such as labels 0 and 1, beside files called 0.png and 1.png."""
    return len(set(cells)) <= min(len(cells) // 10, 10)


def _choose(table: Table, row: int, keys: list[str], folder: str) -> str:
    cells = [column[row] for column in table.columns]
    return choose_file(keys, cells[table.path_column], cells, table.name, folder)


def _choose_path_column(table: Table, counts: dict[int, int], named: dict[int, list[Any]], reading: Reading) -> int:
    if reading.path is not None:
        if (given := table.column(str(reading.path))) not in named:
            raise PlainnetError(
                f"--path {reading.path} is not a column of {table.name} that names images. It has: {table.describe()}."
            )
        return given
    rivals = [index for index, count in counts.items() if count >= 0.8 * max(counts.values())]
    for test in (
        lambda index: any(map(has_image_suffix, table.columns[index][:_SAMPLED_ROWS])),
        lambda index: _OTHER_PICTURES.isdisjoint(words(table.headings[index])),
        lambda index: _PATH_WORDS.intersection(words(table.headings[index])),
        lambda index: table.headings[index] and not table.headings[index].startswith("Unnamed"),
    ):
        rivals = list(filter(test, rivals)) or rivals
    if any(named[index] != named[rivals[0]] for index in rivals):
        names = " and ".join(map(table.title, rivals[:2]))
        raise PlainnetError(f"In {table.name}, both {names} name images. Say which with --path COLUMN.")
    return rivals[0]


def _has_number(row: list[str]) -> bool:
    return any(as_number(cell) is not None for cell in row)


def _take_header(table: Table, column: int, found: list[Any]) -> int:
    """Take the rows above the data off the table, and the fullest as its header. Returns their number."""
    if any(table.headings):
        return 0
    first = next(row for row, key in enumerate(found) if key)
    rows = [[cells[row] for cells in table.columns] for row in range(min(first, _MOST_ROWS_ABOVE_THE_DATA))]
    values = [set(cells[first : first + _SAMPLED_ROWS]) - {""} for cells in table.columns]

    def is_data(index: int) -> bool:
        """Its file is missing, but it is like the rows below."""
        row = rows[index]
        recurs = any(cell in own for cell, own in zip(row, values, strict=True))
        is_below_a_header = index and sum(map(bool, rows[index - 1])) > 1 and not _has_number(rows[index - 1])
        is_alike = (recurs or _has_number(row)) if is_below_a_header else recurs and any(map(str.isdigit, row[column]))
        return has_image_suffix(row[column]) or is_alike

    start = next(filter(is_data, range(len(rows))), len(rows))
    header = max(reversed(rows[:start]), key=lambda row: sum(map(bool, row)), default=table.headings)
    width = max(index + 1 for index, own in enumerate(values) if own)
    if (
        sum(map(bool, header)) == width - 1 > 1
        and not header[width - 1]
        and column == 0
        and _PATH_WORDS.isdisjoint(words(header[0]))
    ):
        header = ["", *header[:-1]]  # R and CelebA leave the first column without a heading
    if sum(map(bool, header)) >= min(2, width):
        table.headings = header
    table.columns = [cells[start:] for cells in table.columns]
    table.first_line += start
    return start

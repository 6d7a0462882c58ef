"""Hugging Face's parquet shards: a column of image files, others as in any table, and class names in the metadata."""

import io
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from plainnet.data.dataset import Listing
from plainnet.data.images import Encoded, name_of
from plainnet.data.known import wnids_for
from plainnet.data.layouts.assembly import Entries, assemble
from plainnet.data.layouts.columns import find_roles
from plainnet.data.layouts.table import Table, cell_text
from plainnet.data.names import split_of
from plainnet.data.reading import Reading
from plainnet.data.tree import File, Tree, check_unpacked_size, stamp_of
from plainnet.errors import PlainnetError

MOST_BYTES_HELD = 512 << 20
_reading = threading.Lock()
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+).*")


def find_shards(tree: Tree) -> Tree:
    """The parquet files that hold images. Any others are tables that name them."""
    return {
        parts: file for parts, file in tree.items() if parts[-1].endswith(".parquet") and _Shard(file).image_columns
    }


def read(shards: Tree, origin: Path, reading: Reading, is_alone: bool) -> Listing:
    splits = {parts: next(filter(None, map(split_of, reversed(parts))), None) for parts in shards}
    if len(sets := {tuple(part for part in parts[:-1] if not split_of(part)) for parts in shards}) > 1:
        places = ", ".join(str(origin.joinpath(*folder)) for folder in sorted(sets))
        raise PlainnetError(f"{origin} holds more than one data set. Give one of: {places}.")
    if any(splits.values()) and (stray := next((parts for parts in shards if not splits[parts]), None)):
        raise PlainnetError(f"The name of {name_of(shards[stray])} does not say train, validation or test.")
    if not is_alone:  # one shard, given by itself, is what was meant
        _check_complete({"/".join(parts): file for parts, file in shards.items()})
    order = sorted(shards, key=lambda parts: (splits[parts] != "train", splits[parts], parts))
    stored = sum(file.stat().st_size for file in shards.values() if isinstance(file, Path))
    first, *_ = opened = [_Shard(shards[parts]).load(reading, held=stored <= MOST_BYTES_HELD) for parts in order]
    if any(shard.class_names != first.class_names for shard in opened):
        raise PlainnetError(f"The shards beside {first.name} list different classes.")

    headings = list(dict.fromkeys(chain(*(shard.columns for shard in opened))))
    columns = [
        list(chain(*(shard.columns.get(name, [""] * len(shard.images)) for shard in opened))) for name in headings
    ]
    images = list(chain(*(shard.images for shard in opened)))
    if not images or not headings:
        raise PlainnetError(
            f"{first.name} is not a table of labelled images: it has no {'labels' if images else 'rows'}."
        )
    roles = find_roles(Table(first.name, headings, list(columns)), reading)
    if roles.labels is None:
        raise PlainnetError(roles.doubt)
    declared = [splits[parts] for parts, shard in zip(order, opened, strict=True) for _ in shard.images]
    entries = Entries(images=images, paths=[image.name for image in images], labels=roles.labels, groups=roles.groups)
    entries.splits = declared if any(declared) else roles.splits
    entries.findings = roles.findings
    if (names := first.class_names.get(roles.labels.headings[0])) is None:
        return _in_order(
            listing := assemble(entries, reading), sorted(listing.classes, key=_natural_order), listing.classes
        )
    if len(set(names)) < len(names):
        raise PlainnetError(f"{first.name} lists the class {Counter(names).most_common(1)[0][0]!r} twice.")
    numbers = [str(number) for number in range(len(names))]
    if unknown := set(roles.labels.cells) - {*numbers, "", "-1"}:
        raise PlainnetError(f"{first.name} has the label {min(unknown)}, but its classes are 0 to {len(names) - 1}.")
    entries.labels = roles.labels._replace(cells=["" if cell == "-1" else cell for cell in roles.labels.cells])
    listing = assemble(entries, replace(reading, task=reading.task or "classes"))
    return replace(_in_order(listing, numbers, listing.classes), classes=names) if listing.targets is None else listing


def _natural_order(name: str) -> tuple[int, str]:
    return len(name) if name.isdecimal() else 1 << 30, name


def _in_order(listing: Listing, order: list[str], classes: tuple[str, ...]) -> Listing:
    if listing.targets is not None:
        return listing
    places = {name: place for place, name in enumerate(order)}
    return replace(listing, classes=tuple(order), labels=np.array([places[name] for name in classes])[listing.labels])


def _check_complete(shards: dict[str, File]) -> None:
    matches = [match for name in shards if (match := _SHARD.fullmatch(name))]
    counts = Counter(match[1] for match in matches)
    for match in matches:
        present = counts[match[1]]
        if present != int(match[3]):
            raise PlainnetError(
                f"{name_of(shards[match[0]])} is one of {int(match[3])} shards, but {present} are there."
            )


class _Shard:
    def __init__(self, file: File) -> None:
        self.file = file
        self.name = name_of(file)
        with self.opened() as shard:
            self.image_columns = [column.name for column in shard.schema_arrow if self._holds_files(shard, column)]

    @staticmethod
    def _holds_files(shard: Any, column: Any) -> bool:
        import pyarrow

        if not pyarrow.types.is_struct(column.type) or column.type.get_field_index("bytes") < 0:
            return column.type in (pyarrow.binary(), pyarrow.large_binary())
        if column.type.get_field_index("path") < 0 or not shard.metadata.num_rows:
            return True
        first = next(shard.iter_batches(1, columns=[f"{column.name}.path"]))[0][0].as_py() or {}
        return not first.get("path") or next(shard.iter_batches(1, columns=[column.name]))[0][0]["bytes"].is_valid

    def load(self, reading: Reading, held: bool) -> "_Shard":
        """Its images are read at once if they are to be `held`, and else a row group at a time."""
        import pyarrow

        chosen = [name for name in self.image_columns if name in ([reading.path] if reading.path else ["img", "image"])]
        if len(chosen := chosen or self.image_columns * (reading.path is None)) != 1:
            raise self._not_images(f"say with --path which of {', '.join(self.image_columns)} holds the images")
        self.image_column = chosen[0]
        with self.opened() as shard:
            schema = shard.schema_arrow
            groups = [shard.metadata.row_group(index) for index in range(shard.num_row_groups)]
            check_unpacked_size(f"A row group of {self.name}", max((g.total_byte_size for g in groups), default=0))
            self.starts = [0, *accumulate(group.num_rows for group in groups)]
            others = [
                column.name
                for column in schema
                if column.name not in self.image_columns and not pyarrow.types.is_struct(column.type)
            ]
            self.columns = {
                name: list(map(cell_text, values)) for name, values in shard.read(others).to_pydict().items()
            }
            if any(len(cells) != self.starts[-1] for cells in self.columns.values()) or not others:
                raise self._not_images("it has no labels") if not others else ValueError("its rows do not add up")
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            numbered = [
                name for name in others if pyarrow.types.is_integer(schema.field(name).type) and name in features
            ]
            self.class_names = {
                name: wnids_for(tuple(map(str, names))) for name in numbered if (names := features[name].get("names"))
            }
            places = [(index, row) for index, group in enumerate(groups) for row in range(group.num_rows)]
            stamp = "" if held or not isinstance(self.file, Path) else stamp_of(self.file)
            contents = [self.read(shard, index) for index in range(len(groups))] if not stamp else []
        self.images = [
            Encoded(f"{self.name}, row {number}", partial(self._image, group, row), f"{stamp} {number}")
            if stamp
            else Encoded(f"{self.name}, row {number}", contents[group][row])
            for number, (group, row) in enumerate(places)
        ]
        return self

    @contextmanager
    def opened(self) -> Iterator[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            with self.file.open("rb") if isinstance(self.file, Path) else io.BytesIO(self.file.content) as stream:
                yield pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
        except PlainnetError:
            raise
        except (
            pyarrow.ArrowException,
            OSError,
            ValueError,
            LookupError,
            AttributeError,
            TypeError,
            StopIteration,
        ) as error:
            raise PlainnetError(f"{self.name} is damaged, or is not parquet ({str(error).strip()}).") from error

    def _not_images(self, reason: str) -> PlainnetError:
        return PlainnetError(f"{self.name} is not a table of labelled images: {reason}.")

    def read(self, shard: Any, group: int) -> list[bytes]:
        table = shard.read_row_group(group, [self.image_column]).flatten()
        contents = table[f"{self.image_column}.bytes" if table.column_names != [self.image_column] else 0].to_pylist()
        if len(contents) != self.starts[group + 1] - self.starts[group]:
            raise ValueError("its rows do not add up")
        for row, content in enumerate(contents, self.starts[group]):
            if not isinstance(content, bytes):
                raise self._not_images(f"row {row} lacks an image")
        return contents

    def _image(self, group: int, row: int) -> bytes:
        with _reading:  # threads take neighbouring rows, and would all read the same group
            return _recent_group(self, group)[row]


@lru_cache(maxsize=2)
def _recent_group(shard: _Shard, group: int) -> list[bytes]:
    with shard.opened() as file:
        return shard.read(file, group)

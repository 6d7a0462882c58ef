"""Hugging Face's parquet shards: a column of image files, a column of labels, and class names in the metadata."""

import io
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Listing, Part, join_parts
from plainnet.data.images import Encoded, name_of
from plainnet.data.known import wnids_for
from plainnet.data.tree import File, check_unpacked_size, stamp_of
from plainnet.errors import PlainnetError
from plainnet.terminal import say

FILE_NAME = re.compile(r".+\.parquet")
MOST_BYTES_HELD = 512 << 20
_reading = threading.Lock()
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+).*")


def read(files: dict[str, File]) -> Listing:
    shards = {name: file for name, file in files.items() if FILE_NAME.fullmatch(name)}
    splits = {name: SPLIT_SPELLINGS.get(re.split(r"[-_.]", name.lower())[0], UNSPLIT) for name in shards}
    if len(set(splits.values())) > 1 and UNSPLIT in splits.values():
        stray = next(name for name in shards if splits[name] == UNSPLIT)
        raise PlainnetError(f"The name of {name_of(shards[stray])} does not begin with train, validation or test.")
    if len(files) > 1:  # one shard, given by itself, is what was meant
        _check_complete(shards)
    order = sorted(shards, key=lambda name: (splits[name] != "train", splits[name], name))
    stored = sum(file.stat().st_size for file in shards.values() if isinstance(file, Path))
    tables = {name: _Shard(shards[name], held=stored <= MOST_BYTES_HELD) for name in order}
    unlabelled = [name for name, table in tables.items() if splits[name] == "test" and set(table.labels) == {-1}]
    if 0 < len(unlabelled) < len(tables):  # as ImageNet's are
        say("The test shards have no labels, so they are left out.")
        tables = {name: table for name, table in tables.items() if name not in unlabelled}

    declared = {table.classes for table in tables.values()}
    if len(declared) > 1:
        raise PlainnetError(f"The shards beside {name_of(shards[order[0]])} list different classes.")
    classes = declared.pop()
    if classes is None:  # the labels are their own names
        values = sorted({label for table in tables.values() for label in table.labels}, key=_natural_order)
        classes = tuple(map(str, values))
        index = {value: label for label, value in enumerate(values)}
        for table in tables.values():
            table.labels = [index[value] for value in table.labels]
    return join_parts(classes, [Part(t.name, splits[name], t.images, t.labels) for name, t in tables.items()])


def _natural_order(label: int | str) -> tuple[bool, int | str]:
    return isinstance(label, str), label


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
    """Its labels are read at once. Its images are too if it is to be `held`, and else a row group at a time."""

    def __init__(self, file: File, held: bool) -> None:
        import pyarrow

        self.file = file
        self.name = name_of(file)
        with self.opened() as shard:
            schema = shard.schema_arrow
            self.image_column = next((column for column in ("img", "image") if column in schema.names), None)
            label_column = next((column for column in ("label", "fine_label") if column in schema.names), None)
            if self.image_column is None or label_column is None:
                raise self._not_images(
                    f"it needs the columns img or image, and label or fine_label, but has {schema.names}"
                )
            kind = schema.field(self.image_column).type
            if not pyarrow.types.is_struct(kind) or kind.get_field_index("bytes") < 0:
                raise self._not_images(f"its column {self.image_column} holds {kind}, not Hugging Face's images")
            groups = [shard.metadata.row_group(index) for index in range(shard.num_row_groups)]
            check_unpacked_size(f"A row group of {self.name}", max((g.total_byte_size for g in groups), default=0))
            self.labels = shard.read([label_column])[0].to_pylist()
            self.starts = [0, *accumulate(group.num_rows for group in groups)]
            if len(self.labels) != self.starts[-1]:
                raise ValueError("its rows do not add up")
            for row, label in enumerate(self.labels):
                if not isinstance(label, int | str):
                    raise self._not_images(f"row {row} lacks a label that is a name or a whole number")
            metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = metadata.get("info", {}).get("features", {}).get(label_column, {}).get("names")
            is_numbered = pyarrow.types.is_integer(schema.field(label_column).type)
            self.classes = wnids_for(tuple(map(str, names))) if names and is_numbered else None
            places = [(index, row) for index, group in enumerate(groups) for row in range(group.num_rows)]
            stamp = "" if held or not isinstance(file, Path) else stamp_of(file)
            contents = [self.read(shard, index) for index in range(len(groups))] if not stamp else []
        self.images = [
            Encoded(f"{self.name}, row {number}", partial(self._image, group, row), f"{stamp} {number}")
            if stamp
            else Encoded(f"{self.name}, row {number}", contents[group][row])
            for number, (group, row) in enumerate(places)
        ]

    @contextmanager
    def opened(self) -> Iterator[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            with self.file.open("rb") if isinstance(self.file, Path) else io.BytesIO(self.file.content) as stream:
                yield pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
        except PlainnetError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, LookupError, AttributeError, TypeError) as error:
            raise PlainnetError(f"{self.name} is damaged, or is not parquet ({str(error).strip()}).") from error

    def _not_images(self, reason: str) -> PlainnetError:
        return PlainnetError(f"{self.name} is not a table of labelled images: {reason}.")

    def read(self, shard: Any, group: int) -> list[bytes]:
        contents = shard.read_row_group(group, [self.image_column]).flatten()[f"{self.image_column}.bytes"].to_pylist()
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

"""Hugging Face's parquet shards: a column of image files, a column of labels, and class names in the metadata."""

import json
import re
from collections import Counter
from typing import Any

from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Listing, Part, join_parts
from plainnet.data.images import Encoded, name_of
from plainnet.data.tree import File, content_of
from plainnet.errors import PlainnetError

FILE_NAME = re.compile(r".+\.parquet")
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
    tables = {name: _read_shard(shards[name]) for name in order}

    declared = {names for _, _, names in tables.values()}
    if len(declared) > 1:
        raise PlainnetError(f"The shards beside {name_of(shards[order[0]])} list different classes.")
    classes = declared.pop()
    if classes is None:  # the labels are their own names
        values = sorted({label for _, labels, _ in tables.values() for label in labels}, key=_natural_order)
        classes, index = tuple(map(str, values)), {value: label for label, value in enumerate(values)}
        tables = {name: (images, [index[v] for v in labels], None) for name, (images, labels, _) in tables.items()}
    return join_parts(classes, [Part(name_of(shards[name]), splits[name], *tables[name][:2]) for name in order])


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


def _read_shard(file: File) -> tuple[list[Encoded], list[Any], tuple[str, ...] | None]:
    import pyarrow
    import pyarrow.parquet

    name = name_of(file)
    try:
        shard = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content_of(file)), page_checksum_verification=True)
        schema = shard.schema_arrow
        image_column = next((column for column in ("img", "image") if column in schema.names), None)
        label_column = next((column for column in ("label", "fine_label") if column in schema.names), None)
        if image_column is None or label_column is None:
            raise ValueError(f"it needs the columns img or image, and label or fine_label, but has {schema.names}")
        table = shard.read([image_column, label_column])
        contents, labels = table.flatten()[f"{image_column}.bytes"].to_pylist(), table[label_column].to_pylist()
        for row, (content, label) in enumerate(zip(contents, labels, strict=True)):
            if not isinstance(content, bytes) or not isinstance(label, int | str):
                raise ValueError(f"row {row} lacks an image or a label")
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = metadata.get("info", {}).get("features", {}).get(label_column, {}).get("names")
        classes = tuple(map(str, names)) if names and pyarrow.types.is_integer(table[label_column].type) else None
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise PlainnetError(f"{name} is damaged, or is not a table of images ({str(error).strip()}).") from error
    return [Encoded(f"{name}, row {row}", content) for row, content in enumerate(contents)], labels, classes

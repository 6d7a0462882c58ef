"""Images that are in memory or in an .npz file: arrays, tensors, pairs, a DataFrame or a torch Dataset."""

import io
import os
import tokenize
import zipfile
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from plainnet.data.dataset import Listing, Sample
from plainnet.data.deep import DeepImage, from_samples
from plainnet.data.images import as_array, decode
from plainnet.data.layouts import loose
from plainnet.data.layouts.assembly import Entries, assemble
from plainnet.data.layouts.columns import find_roles
from plainnet.data.layouts.labels import Labels, joined
from plainnet.data.layouts.lookup import Finder
from plainnet.data.layouts.table import Table, cell_text, images_in, name_files, no_files_named
from plainnet.data.names import split_of, words
from plainnet.data.reading import Reading
from plainnet.data.tree import DECOMPRESSION_ERRORS, File, check_unpacked_size, content_of
from plainnet.errors import PlainnetError
from plainnet.files import user_path

_Array = np.ndarray | torch.Tensor
_ORIGIN = "the data"
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes"}


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "to_dict")


def is_batch(array: Any) -> bool:
    """Whether it is several images. With three axes it is one, unless its last is too long to be colours."""
    if isinstance(array, torch.Tensor):
        return array.ndim == 4 or (array.ndim == 3 and min(array.shape[0], array.shape[2]) > 4)
    return isinstance(array, np.ndarray) and (
        array.ndim == 4 or (array.ndim == 3 and min(array.shape) > 4 and array.shape[1] == array.shape[2])
    )


def unbatched(images: Any) -> list[Any]:
    """A batch with its colours first, as PyTorch has them, is turned round."""
    if isinstance(images, np.ndarray) and images.ndim == 4 and images.shape[1] <= 4 < images.shape[3]:
        images = images.transpose(0, 2, 3, 1)
    return list(images)


def images_and_labels(data: Any) -> tuple[list[Any], list[Any]] | None:
    """From (images, labels), pairs or a Dataset. None for anything else."""
    if isinstance(data, torch.utils.data.DataLoader):
        data = data.dataset
    if isinstance(data, tuple | list) and len(data) == 2 and _are_columns(*data):
        return unbatched(data[0]), list(data[1])
    if isinstance(data, torch.utils.data.Dataset) or hasattr(data, "column_names"):
        items = (
            list(data)
            if isinstance(data, torch.utils.data.IterableDataset)
            else [data[row] for row in range(len(data))]
        )
    else:
        items = list(data) if isinstance(data, tuple | list | zip) else []
    if items and all(isinstance(item, Mapping) for item in items):
        items = [
            (next(filter(_is_picture, item.values()), None), item.get("label", item.get("labels"))) for item in items
        ]
    if not items or not all(map(_is_pair, items)):
        return None
    images, labels = zip(*items, strict=True)
    if isinstance(names := getattr(getattr(data, "dataset", data), "classes", None), Sequence):  # as torchvision's have
        labels = tuple(names[label] if isinstance(label, int) else label for label in labels)
    return list(images), list(labels)


def _is_picture(item: Any) -> bool:
    return isinstance(item, Image.Image) or (isinstance(item, _Array) and item.ndim > 1)


def _is_pair(item: Any) -> bool:
    if not isinstance(item, tuple | list) or len(item) != 2 or _is_picture(item[1]):
        return False
    return _is_picture(item[0]) or (isinstance(item[0], str | os.PathLike) and not os.path.isfile(str(item[1])))  # noqa: PTH113


def _are_columns(images: Any, labels: Any) -> bool:
    """And not two images, or two pairs."""
    if not all(isinstance(part, tuple | list | range) or getattr(part, "ndim", 0) > 0 for part in (images, labels)):
        return False
    if isinstance(images, _Array) and images.ndim == 3 and _is_picture(labels) and images.shape[2] <= 4:
        return False
    is_image = isinstance(images, _Array) and images.ndim == 2
    return not (is_image or _is_pair(images) or any(map(_is_picture, islice(labels, 1))))


def read_memory(data: Any, reading: Reading) -> Listing:
    if is_frame(data):
        table, pictures = _frame_as_table(data)
        if pictures is None:
            return loose.read_given_tables([table], _find_files(table, reading), reading)
        roles = find_roles(table, reading)
        if roles.labels is None:
            raise PlainnetError(roles.doubt)
        return _listing(
            pictures, roles.labels, reading, splits=roles.splits, groups=roles.groups, findings=roles.findings
        )
    if (found := images_and_labels(data)) is None:
        raise PlainnetError(
            "data must be a path or a name, (images, labels), a list of pairs, a DataFrame or a torch Dataset, "
            f"not this {type(data).__name__}."
        )
    images, labels = found
    if len(images) != len(labels) or not images:
        raise PlainnetError(
            f"The data has {len(images):,} images and {len(labels):,} labels. Give a label for each image."
        )
    is_normalised = isinstance(images[0], torch.Tensor) and images[0].is_floating_point() and reading.levels is None
    if is_normalised and min(image.min() for image in images) < 0:
        raise PlainnetError("The tensors have negative values. Leave Normalize out, or give levels.")
    return _listing(images, _labels(labels, _ORIGIN), reading)


def images_in_frame(frame: Any) -> list[Any]:
    table, pictures = _frame_as_table(frame)
    return images_in(table, _find_files(table, Reading())) if pictures is None else pictures


def _find_files(table: Table, reading: Reading) -> Finder:
    if not name_files(table, "", finder := loose.finder_for(Path.cwd(), reading), reading):
        raise no_files_named(table, reading)
    return finder


def _frame_as_table(frame: Any) -> tuple[Table, list[Any] | None]:
    """With the column that holds the images themselves, if there is one."""
    columns = {str(name): list(frame[name]) for name in frame.columns}
    pictured = next((name for name, values in columns.items() if values and _is_picture(values[0])), None)
    pictures = None if pictured is None else columns.pop(pictured)
    return Table(
        "the DataFrame", list(columns), [list(map(cell_text, values)) for values in columns.values()]
    ), pictures


def _labels(labels: Sequence[Any], origin: str) -> Labels:
    """Each is a name, a number, a list of tags, or a row of marks or measurements."""
    plain = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
    widths = {len(label) if isinstance(label, list | tuple) else None for label in plain}
    if len(widths) == 1 and (width := widths.pop()) and not isinstance(plain[0][0], str):
        columns = [list(map(cell_text, column)) for column in zip(*plain, strict=True)]
        return (
            joined(list(map(str, range(width))), columns, origin)
            if width > 1
            else Labels(columns[0], ("label",), origin)
        )
    return Labels(list(map(cell_text, plain)), ("label",), origin)


def _listing(images: list[Any], labels: Labels, reading: Reading, **others: Any) -> Listing:
    """Floats are read alike throughout: from 0 to 1 if all are, or else by the set's own range."""
    arrays = {row: as_array(image) for row, image in enumerate(images) if isinstance(image, _Array)}
    is_plain = reading.levels is None and all(
        array.dtype == np.uint8 or (array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1)
        for array in arrays.values()
    )

    def sample(row: int) -> Sample:
        if isinstance(images[row], str | os.PathLike):
            return user_path(images[row]).absolute()
        try:
            if row in arrays and not is_plain and arrays[row].dtype != np.uint8:
                return from_samples(arrays[row], reading.channels)
            if row in arrays and arrays[row].dtype == np.uint8 and arrays[row].shape[2] in (1, 3):
                return arrays[row]
            decoded = decode(arrays.get(row, images[row]), None, reading.channels)
        except PlainnetError as error:
            raise PlainnetError(f"Image {row} of {labels.origin}: {str(error).rstrip('.')}.") from error
        return decoded if isinstance(decoded, DeepImage) else np.asarray(decoded)

    paths = [
        os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {row}" for row, image in enumerate(images)
    ]
    return assemble(
        Entries(images=list(map(sample, range(len(images)))), paths=paths, labels=labels, **others), reading
    )


def read_npz(file: File, name: str, reading: Reading) -> Listing:
    """Such as MedMNIST's `train_images` with `train_labels`, or Keras's `x_test` with `y_test`."""
    try:
        with np.load(io.BytesIO(content_of(file)), allow_pickle=False) as archive:
            check_unpacked_size(name, sum(member.file_size for member in archive.zip.infolist()))
            arrays = {key: array for key, array in archive.items() if isinstance(array, np.ndarray) and array.ndim}
    except PlainnetError:
        raise
    except (
        *DECOMPRESSION_ERRORS,
        zipfile.BadZipFile,
        ValueError,
        TypeError,
        RuntimeError,
        MemoryError,
        SyntaxError,
        tokenize.TokenError,
    ) as error:
        raise PlainnetError(f"{name} is damaged, or is not an .npz file of plain arrays ({error}).") from error
    images: list[Any] = []
    labels: list[Any] = []
    splits = []
    for key in sorted((key for key in arrays if arrays[key].ndim > 2), key=lambda key: split_of(key) != "train"):
        rivals = [
            k
            for k, array in arrays.items()
            if array.ndim < 3 and len(array) == len(arrays[key]) and split_of(k) == split_of(key)
        ]
        asked = [k for k in rivals if {k, *words(k)}.intersection(reading.listed("label") or _LABEL_WORDS)]
        if len(rivals := asked or rivals * (reading.label is None)) != 1 or split_of(key) in splits:
            images = []
            break
        images += unbatched(arrays[key])
        labels += list(arrays[rivals[0]])
        splits += [split_of(key)] * len(arrays[key])
    if not images:
        found = "; ".join(f"{key} {array.shape}" for key, array in arrays.items()) or "nothing"
        raise PlainnetError(
            f"{name} needs images and labels for each split, and has: {found}. Name the labels with --label."
        )
    return _listing(images, _labels(labels, name), reading, splits=splits)

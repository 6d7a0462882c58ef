"""CIFAR-10 and CIFAR-100, in their binary and Python layouts."""

import re

import numpy as np

from plainnet.data.dataset import Listing, Part, join_parts
from plainnet.data.images import name_of
from plainnet.data.known import CIFAR10_CLASSES
from plainnet.data.layouts.pickles import read_pickle
from plainnet.data.tree import File, content_of
from plainnet.errors import PlainnetError

FILE_NAME = re.compile(r"(data_batch_[1-5]|test_batch|train|test)(\.bin)?")
_IMAGE_BYTES = 3 * 32 * 32


def read(files: dict[str, File]) -> Listing:
    batches = {match[1]: file for name, file in files.items() if (match := FILE_NAME.fullmatch(name))}
    numbers = [int(stem[-1]) for stem in batches if stem.startswith("data_batch")]
    if missing := set(range(1, max(numbers, default=0))) - set(numbers):
        raise PlainnetError(f"data_batch_{min(missing)} is missing beside {name_of(batches[min(batches)])}.")
    is_cifar100 = not any("batch" in stem for stem in batches)
    parts = []
    for stem, file in sorted(batches.items(), key=lambda item: (item[0].startswith("test"), item[0])):
        try:
            reader = _read_binary if name_of(file).endswith(".bin") else _read_python
            rows, labels = reader(content_of(file), is_cifar100)
        except ValueError as error:
            raise PlainnetError(f"{name_of(file)} is not a whole CIFAR batch ({error}). Get a fresh copy.") from error
        images = rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
        parts.append(Part(name_of(file), "test" if stem.startswith("test") else "train", images, labels))
    return join_parts(_class_names(files, is_cifar100), parts)


def _read_binary(content: bytes, is_cifar100: bool) -> tuple[np.ndarray, np.ndarray]:
    label_bytes = 2 if is_cifar100 else 1  # the coarse label comes before the fine one
    if len(content) % (label_bytes + _IMAGE_BYTES):
        raise ValueError("it ends in the middle of an image")
    records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _read_python(content: bytes, is_cifar100: bool) -> tuple[np.ndarray, np.ndarray]:
    batch = read_pickle(content)
    rows = np.asarray(batch.get("data"))
    labels = np.asarray(batch.get("fine_labels" if is_cifar100 else "labels"))
    if rows.dtype != np.uint8 or rows.shape[1:] != (_IMAGE_BYTES,) or labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ValueError("it has no 32x32 images with labels")
    return rows, labels


def _class_names(files: dict[str, File], is_cifar100: bool) -> list[str]:
    text, pickled = ("fine_label_names.txt", "meta") if is_cifar100 else ("batches.meta.txt", "batches.meta")
    file = files.get(text) or files.get(pickled)
    if file is None:
        return [str(label) for label in range(100)] if is_cifar100 else list(CIFAR10_CLASSES)
    try:
        if text in files:
            return [line.strip() for line in content_of(file).decode("utf-8-sig").splitlines() if line.strip()]
        names = read_pickle(content_of(file))["fine_label_names" if is_cifar100 else "label_names"]
        return [name if isinstance(name, str) else name.decode() for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise PlainnetError(f"{name_of(file)} holds no class names ({error}). Get a fresh copy.") from error

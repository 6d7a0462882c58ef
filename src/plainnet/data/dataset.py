"""The one table of samples that every source becomes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plainnet.data.images import Encoded
from plainnet.data.tree import content_of
from plainnet.errors import PlainnetError

Sample = np.ndarray | Encoded | Path
"""An image that has not been decoded or resized yet."""

UNSPLIT = "all"
SPLIT_SPELLINGS = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}


class Part(NamedTuple):
    """Samples from one file or folder."""

    name: str
    split: str
    images: Sequence[Sample] | np.ndarray
    labels: Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    images: list[Sample]
    labels: np.ndarray
    """Indices into `classes`."""
    splits: dict[str, np.ndarray]
    """The rows of each split that the source itself declares, or of UNSPLIT."""

    def select(self, rows: np.ndarray) -> list[Sample]:
        return [self.images[row] for row in rows]

    @cached_property
    def digests(self) -> np.ndarray:
        """A 64-bit hash of each image as it is stored, which knows it again under any name."""
        return np.frombuffer(b"".join(hashlib.sha256(_content(image)).digest()[:8] for image in self.images), "<u8")

    def fingerprint(self) -> str:
        """Changes when any image, label, class or declared split does."""
        sizes = {split: len(rows) for split, rows in self.splits.items()}
        content = self.digests.tobytes() + self.labels.astype("<i8").tobytes() + ascii((self.classes, sizes)).encode()
        return hashlib.sha256(content).hexdigest()


def _content(image: Sample) -> bytes:
    if isinstance(image, np.ndarray):
        return image.tobytes()
    try:
        return content_of(image)
    except OSError as error:
        raise PlainnetError(f"Cannot read the image {image}: {error.strerror}.") from error


def join_parts(classes: Sequence[str], parts: Iterable[Part]) -> Dataset:
    if len(set(classes)) != len(classes):
        twice = next(name for name in classes if classes.count(name) > 1)
        raise PlainnetError(f"The data lists the class {twice!r} twice. Give each class its own name.")
    images: list[Sample] = []
    labels: list[np.ndarray] = []
    splits: dict[str, list[int]] = {}
    for part in parts:
        part_labels = np.asarray(part.labels, np.int64)
        if len(part_labels) != len(part.images) or len(part_labels) == 0:
            counts = f"{len(part.images)} images and {len(part_labels)} labels"
            raise PlainnetError(f"{part.name} is damaged: it has {counts}. Get a fresh copy.")
        if (unknown := part_labels[(part_labels < 0) | (part_labels >= len(classes))]).size:
            raise PlainnetError(f"{part.name} has the label {unknown[0]}, but its classes are 0 to {len(classes) - 1}.")
        splits.setdefault(part.split, []).extend(range(len(images), len(images) + len(part.images)))
        images.extend(part.images)
        labels.append(part_labels)
    return Dataset(tuple(classes), images, np.concatenate(labels), {name: np.array(r) for name, r in splits.items()})

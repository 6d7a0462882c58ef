"""The one table of samples that every source becomes."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainnet.data.deep import Span, levels_for
from plainnet.data.images import Encoded, name_of
from plainnet.data.tree import content_of
from plainnet.errors import ChangedImageError, PlainnetError

Sample = np.ndarray | Encoded | Path
"""An image that has not been resized yet, and usually not decoded."""

CHANGED = "it has been changed or removed since it was checked"
UNSPLIT = "all"
SPLIT_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


class Part(NamedTuple):
    """Samples from one file or folder."""

    name: str
    split: str
    images: Sequence[Sample] | np.ndarray
    labels: Sequence[int] | np.ndarray


class Skipped(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Listing:
    """What a source says that it holds. No image has been opened."""

    classes: tuple[str, ...]
    images: list[Sample]
    labels: np.ndarray
    """Indices into `classes`."""
    splits: dict[str, np.ndarray]
    """The rows of each split that the source itself declares, or of UNSPLIT."""
    groups: np.ndarray | None = None
    """A name for each image, shared by those that a split must not part, such as one patient's."""
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Dataset(Listing):
    """The images of a listing that can be read, with what was learnt by reading them."""

    names: list[str]
    digests: np.ndarray
    """A 64-bit hash of each image as it is stored, which knows it again under any name."""
    pixel_digests: np.ndarray
    """The same of its pixels, which knows it again in another format or with other metadata."""
    sizes: np.ndarray
    """(images, 2): width and height, a large JPEG's being reduced."""
    spans: list[Span]
    """Of those images that have more than 8 bits."""

    def select(self, rows: np.ndarray) -> Sequence[Sample]:
        """Reading one raises ChangedImageError unless it is still the image that was checked."""
        return _Selection(self, rows)

    def keys(self) -> np.ndarray:
        """A hash of each image with its label and the list of classes."""
        salts = [
            digest_of(ascii((label, self.classes[label], len(self.classes))).encode())
            for label in range(len(self.classes))
        ]
        return self.digests ^ np.array(salts, np.uint64)[self.labels]

    def levels(self) -> dict[str, tuple[float, float]]:
        return levels_for(self.spans)

    def signatures(self, rows: np.ndarray) -> np.ndarray:
        """What a model keeps to know these images again."""
        return np.concatenate([self.digests[rows], self.pixel_digests[rows]])

    def among(self, signatures: np.ndarray) -> np.ndarray:
        """For each image, whether it has one of these."""
        return np.isin(self.digests, signatures) | np.isin(self.pixel_digests, signatures)

    @cached_property
    def units(self) -> np.ndarray:
        """A number for each image, shared by copies and by members of a group. No name or order affects it."""
        _, owners = np.unique(self.pixel_digests, return_inverse=True)
        if self.groups is not None:
            from scipy.sparse import coo_array, csgraph

            count = len(owners)
            (_, groups) = np.unique(self.groups, return_inverse=True)
            links = coo_array((np.ones(count), (owners, count + groups)), shape=(2 * count, 2 * count))
            owners = csgraph.connected_components(links, directed=False)[1][owners]
        least = np.full(owners.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(least, owners, self.digests)
        return least[owners]

    def related(self, chosen: np.ndarray) -> np.ndarray:
        """For each image, whether it is one of the `chosen`, a copy of one, or in the group of one."""
        return np.isin(self.units, self.units[chosen])

    def duplicates(self) -> list[np.ndarray]:
        """The rows of each set of identical images."""
        _, owners, counts = np.unique(self.pixel_digests, return_inverse=True, return_counts=True)
        rows = np.flatnonzero(counts[owners] > 1)
        rows = rows[np.argsort(owners[rows], kind="stable")]
        return sorted(np.split(rows, np.cumsum(counts[counts > 1]))[:-1], key=min)

    def fingerprint(self) -> str:
        """Changes when any image, label, class or declared split does."""
        sizes = {split: len(rows) for split, rows in self.splits.items()}
        content = self.digests.tobytes() + self.labels.astype("<i8").tobytes() + ascii((self.classes, sizes)).encode()
        return hashlib.sha256(content).hexdigest()


def digest_of(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


class _Selection(Sequence[Sample]):
    def __init__(self, dataset: Dataset, rows: np.ndarray) -> None:
        self.dataset = dataset
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Selection(self.dataset, self.rows[index])
        image = self.dataset.images[row := self.rows[index]]
        if isinstance(image, np.ndarray) or (isinstance(image, Encoded) and isinstance(image.source, bytes)):
            return image
        return Encoded(name_of(image), partial(_unchanged_content, image, int(self.dataset.digests[row])))


def _unchanged_content(file: Path | Encoded, digest: int) -> bytes:
    with suppress(OSError, PlainnetError):
        if digest_of(content := content_of(file)) == digest:
            return content
    raise ChangedImageError(name_of(file), CHANGED)


def join_parts(classes: Sequence[str], parts: Iterable[Part]) -> Listing:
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
            raise PlainnetError(f"{part.name} has {counts}. It needs a label for each image, and at least one.")
        if (unknown := part_labels[(part_labels < 0) | (part_labels >= len(classes))]).size:
            raise PlainnetError(f"{part.name} has the label {unknown[0]}, but its classes are 0 to {len(classes) - 1}.")
        splits.setdefault(part.split, []).extend(range(len(images), len(images) + len(part.images)))
        images.extend(part.images)
        labels.append(part_labels)
    rows = {name: np.array(members) for name, members in splits.items()}
    return Listing(classes=tuple(classes), images=images, labels=np.concatenate(labels), splits=rows)


def list_named(entries: Sequence[tuple[Sample, str, str]]) -> Listing:
    """From each image with the names of its class and its split."""
    images, names, splits = zip(*entries, strict=True)
    labels = {name: label for label, name in enumerate(sorted(set(names)))}
    split_names = np.array(splits)
    return Listing(
        classes=tuple(labels),
        images=list(images),
        labels=np.array([labels[name] for name in names], np.int64),
        splits={split: np.flatnonzero(split_names == split) for split in dict.fromkeys(splits)},
    )

"""The one table of samples that every source becomes."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainnet.data.copies import components
from plainnet.data.deep import DeepImage, Span, levels_for
from plainnet.data.images import Encoded, name_of
from plainnet.data.known import are_wnids
from plainnet.data.tree import content_of
from plainnet.errors import ChangedImageError, PlainnetError
from plainnet.nets.architectures import LARGEST_SMALL_INPUT
from plainnet.terminal import so_many

Sample = np.ndarray | DeepImage | Encoded | Path
"""An image that has not been resized yet, and usually not decoded."""

CHANGED = "it has been changed or removed since it was checked"
IN_MEMORY = "memory"
NO_GROUP = 0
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


class Finding(NamedTuple):
    """Something that is left out of the data, or may be wrong with it."""

    kind: str
    message: str
    files: Sequence[str] = ()


def finding(kind: str, what: str, files: Sequence[str], noun: str = "image") -> Finding:
    return Finding(kind, f"{what}: {so_many(len(files), noun)}, such as {files[0]}.", files)


@dataclass(frozen=True, kw_only=True)
class Listing:
    """What a source says that it holds. No image has been opened."""

    classes: tuple[str, ...]
    images: list[Sample]
    labels: np.ndarray
    """Indices into `classes`. Zeros for the other tasks."""
    task: str = "classes"
    targets: np.ndarray | None = None
    """For the other tasks: (images, outputs), with the outputs named in `classes`."""
    splits: dict[str, np.ndarray]
    """The rows of each split that the source itself declares, or of UNSPLIT."""
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    """For each signal, such as a patient column: a hash for each image, shared by those that a split must not part."""
    group_names: dict[int, str] = field(default_factory=dict)
    """By their hashes."""
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How it was read, where that is not plain."""


@dataclass(frozen=True, kw_only=True)
class Dataset(Listing):
    """The images of a listing that can be read, with what was learnt by reading them."""

    location: str
    """A known name, an absolute path, or IN_MEMORY."""
    names: list[str]
    digests: np.ndarray
    """A 64-bit hash of each image as it is stored, which knows it again under any name."""
    pixel_digests: np.ndarray
    """The same of its pixels, which knows it again in another format or with other metadata."""
    sizes: np.ndarray
    """(images, 2): width and height, a large JPEG's being reduced."""
    spans: list[Span]
    """Of those images that have more than 8 bits."""
    near_copies: np.ndarray
    """(pairs, 2): rows that are copies of each other, though their pixels differ."""

    def select(self, rows: np.ndarray) -> Sequence[Sample]:
        """Reading one raises ChangedImageError unless it is still the image that was checked."""
        return _Selection(self, rows)

    def keys(self) -> np.ndarray:
        """A hash of each image with its label and the list of classes."""
        salts = [
            digest_of(ascii((label, self.classes[label], len(self.classes))).encode())
            for label in range(len(self.classes))
        ]
        keys = self.digests ^ np.array(salts, np.uint64)[self.labels]
        if self.targets is None:
            return keys
        return keys ^ np.array([digest_of(row.tobytes()) for row in self.targets], np.uint64)

    @cached_property
    def strata(self) -> np.ndarray:
        """What a split keeps in proportion: each image's class, its rarest tag, or the fifth that its value is in."""
        if self.targets is None:
            return self.labels
        if self.task == "multilabel":
            return np.where(self.targets.any(1), 1 + (self.targets / self.targets.sum(0).clip(1)).argmax(1), 0)
        values = self.targets[:, 0]
        return np.sort(values).searchsorted(values) * min(5, 1 + len(values) // 10) // len(values)

    def counts(self) -> dict[str, int]:
        """How many images have each class or tag."""
        sizes = np.bincount(self.labels, minlength=len(self.classes)) if self.targets is None else self.targets.sum(0)
        return dict(zip(self.classes, map(int, sizes), strict=True))

    def suits_public_weights(self, size: int | None = None) -> bool:
        """Large images, but not ImageNet's: the weights have trained on those, so no score would be honest."""
        is_large = min(size or math.inf, np.median(self.sizes.max(1))) > LARGEST_SMALL_INPUT
        return bool(is_large) and not are_wnids(self.classes)

    def unit_names(self, rows: np.ndarray) -> list[str]:
        """The first name among each unit's groups. A set of copies gets a number, and a lone image nothing."""
        names: dict[int, str] = {}
        for signal, hashes in reversed(self.groups.items()):
            numbers = np.unique(hashes, return_inverse=True)[1].tolist()
            known = zip(self.units.tolist(), hashes.tolist(), numbers, strict=True)
            pairs = {(unit, self.group_names.get(own, f"{signal} {number + 1}")) for unit, own, number in known if own}
            names |= dict(sorted(pairs, reverse=True))
        units, counts = np.unique(self.units, return_counts=True)
        copies = [unit for unit in units[counts > 1].tolist() if unit not in names]
        names |= {unit: f"copies {number}" for number, unit in enumerate(copies, 1)}
        return [names.get(unit, "") for unit in self.units[rows].tolist()]

    def levels(self) -> dict[str, tuple[float, float]]:
        return levels_for(self.spans)

    def signatures(self, rows: np.ndarray) -> np.ndarray:
        """What a model keeps to know these images again."""
        return np.concatenate([self.digests[rows], self.pixel_digests[rows]])

    def among(self, signatures: np.ndarray) -> np.ndarray:
        """For each image, whether it or a group of its has one of these."""
        return np.any(
            [np.isin(own, signatures) for own in (self.digests, self.pixel_digests, *self.groups.values())], 0
        )

    def groups_of(self, rows: np.ndarray) -> np.ndarray:
        return np.setdiff1d(np.concatenate([self.digests[:0], *(own[rows] for own in self.groups.values())]), NO_GROUP)

    @cached_property
    def units(self) -> np.ndarray:
        """A number for each image, shared by copies and by members of a group. No name or order affects it."""
        owners = joined_by(len(self.images), [self.pixel_digests, *self.groups.values()], self.near_copies)
        least = np.full(owners.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(least, owners, self.digests)
        return least[owners]

    def related(self, chosen: np.ndarray) -> np.ndarray:
        """For each image, whether it is one of the `chosen`, a copy of one, or in the group of one."""
        return np.isin(self.units, self.units[chosen])

    def duplicates(self) -> list[np.ndarray]:
        """The rows of each set of copies."""
        owners = joined_by(len(self.images), [self.pixel_digests], self.near_copies)
        _, owners, counts = np.unique(owners, return_inverse=True, return_counts=True)
        rows = np.flatnonzero(counts[owners] > 1)
        rows = rows[np.argsort(owners[rows], kind="stable")]
        return sorted(np.split(rows, np.cumsum(counts[counts > 1]))[:-1], key=min)

    def fingerprint(self) -> str:
        """Changes when any image, label, class or declared split does."""
        sizes = {split: len(rows) for split, rows in self.splits.items()}
        content = self.digests.tobytes() + self.labels.astype("<i8").tobytes() + ascii((self.classes, sizes)).encode()
        return hashlib.sha256(content + (b"" if self.targets is None else self.targets.tobytes())).hexdigest()


def digest_of(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def joined_by(count: int, signals: Iterable[np.ndarray], *pairs: np.ndarray) -> np.ndarray:
    """A number for each of so many images, shared by those that any signal's hash or any of the pairs connects."""
    links = [np.zeros((0, 2), int), *pairs]
    for hashes in signals:
        _, firsts, owners = np.unique(hashes, return_index=True, return_inverse=True)
        later = np.flatnonzero((firsts[owners] != np.arange(count)) & (hashes != NO_GROUP))
        links.append(np.stack([later, firsts[owners[later]]], 1))
    return components(count, np.concatenate(links))


def hashed_groups(signal: str, names: Sequence[str]) -> np.ndarray:
    """A model remembers these, and so knows its training subjects in other data. An empty name is no group."""
    hashes = {name: digest_of(ascii((signal, name)).encode()) if name else NO_GROUP for name in set(names)}
    return np.array([hashes[name] for name in names], np.uint64)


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
        if isinstance(image, np.ndarray | DeepImage) or (
            isinstance(image, Encoded) and isinstance(image.source, bytes)
        ):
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

"""A run's splits as its folder keeps them, and how they are found again in the data."""

import base64
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Self

import numpy as np

from plainnet.data.dataset import CHANGED, Dataset, Skipped
from plainnet.data.survey import warn_of
from plainnet.errors import PlainnetError
from plainnet.model.provenance import unpack_digests


@dataclass(frozen=True)
class RecordedSplits:
    rows: dict[str, list[int]]
    keys: str = ""
    """Each row's `Dataset.keys`, packed."""
    test_names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.keys and len(self.test_names) != len(self.rows.get("test", ())):
            raise ValueError("each test image needs a name")
        unpack_digests(self.keys)

    @classmethod
    def of(cls, dataset: Dataset, splits: dict[str, np.ndarray]) -> Self:
        keys = base64.b64encode(dataset.keys().astype("<u8").tobytes()).decode()
        names = [dataset.names[row] for row in splits.get("test", ())]
        return cls({name: rows.tolist() for name, rows in splits.items()}, keys, names)

    def checked(self, images: int, origin: Path) -> dict[str, np.ndarray]:
        splits = {name: np.array(rows) for name, rows in self.rows.items()}
        listed = np.concatenate([np.arange(0), *splits.values()])
        if "train" not in splits or len(splits) < 2 or len(np.intersect1d(listed, np.arange(images))) < len(listed):
            raise PlainnetError(f"{origin} is damaged: it lists an image twice, or one that is not there.")
        return splits

    def without_lost_tests(self, dataset: Dataset, origin: Path) -> tuple[Dataset, dict[str, np.ndarray]] | None:
        """For data that has changed. None unless only some of its test images have, which steer nothing."""
        if not self.keys:
            return None
        keys = unpack_digests(self.keys)
        recorded, unclaimed = self.checked(len(keys), origin), defaultdict(list)
        for row, key in reversed(list(enumerate(dataset.keys().tolist()))):
            unclaimed[key].append(row)
        splits = {
            name: np.array([unclaimed[key].pop() if unclaimed[key] else -1 for key in keys[recorded[name]].tolist()])
            for name in sorted(recorded, key=lambda name: name == "test")  # of two copies, it is the test one that went
        }
        tests = splits.pop("test", np.arange(0))
        if any(rows.min() < 0 for rows in splits.values()) or (tests < 0).all() or (tests >= 0).all():
            return None
        gone = [name for name, row in zip(self.test_names, tests, strict=True) if row < 0]
        newcomers = {_ending(dataset.names[row]) for rows in unclaimed.values() for row in rows}
        if not newcomers <= set(map(_ending, gone)):  # an image was added, or moved to another class
            return None
        named = {_ending(file.name) for file in dataset.skipped}
        lost = [Skipped(name, CHANGED) for name in gone if _ending(name) not in named]
        warn_of(lost)
        return replace(dataset, skipped=dataset.skipped + lost), splits | {"test": tests[tests >= 0]}


def _ending(name: str) -> tuple[str, ...]:
    """What stays of a path when the data is moved."""
    return PurePath(name).parts[-2:]

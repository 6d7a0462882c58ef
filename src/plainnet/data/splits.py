"""Hold images out for validation and test: seeded, stratified, and never parting identical images."""

import math

import numpy as np

from plainnet.data.dataset import UNSPLIT, Dataset
from plainnet.errors import PlainnetError

TEST_SHARE = 0.2


def default_validation_share(images: int) -> float:
    """A hundredth, or enough for 500 images, but never more than a tenth."""
    return min(0.1, max(0.01, 500 / images))


def has_held_out_split(dataset: Dataset) -> bool:
    return "test" in dataset.splits or "validation" in dataset.splits


def make_splits(
    dataset: Dataset, seed: int, validation_share: float | None = None, trained_on: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The rows for train, validation and test. Splits that the data declares are kept, and empty ones left out.

    `trained_on` holds the digests of images that the starting weights have seen. They are never held out.
    """
    seen = np.zeros(len(dataset.images), bool) if trained_on is None else np.isin(dataset.digests, trained_on)
    splits = {"train" if name == UNSPLIT else name: rows for name, rows in dataset.splits.items()}
    if "train" not in splits:
        raise PlainnetError(f"The data has no training images, only: {', '.join(splits)}.")
    if len(np.unique(dataset.labels[splits["train"]])) < 2:
        raise PlainnetError("Training needs images of at least two classes, and the data has one.")
    random = np.random.default_rng(seed)
    if not has_held_out_split(dataset):
        splits["train"], splits["test"] = _hold_out(dataset, splits["train"], TEST_SHARE, random, seen)
        if splits["test"].size == 0:
            raise PlainnetError(
                "No image can be held out for testing. Some class needs two different images, one of them new."
            )
    if "validation" not in splits:
        share = default_validation_share(len(splits["train"])) if validation_share is None else validation_share
        splits["train"], splits["validation"] = _hold_out(dataset, splits["train"], share, random, seen)
    return {name: splits[name] for name in ("train", "validation", "test") if len(splits.get(name, ()))}


def _hold_out(
    dataset: Dataset, rows: np.ndarray, share: float, random: np.random.Generator, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and the rows held out. Every class keeps at least one image."""
    digests, first = np.unique(dataset.digests[rows], return_index=True)
    labels, barred = dataset.labels[rows[first]], seen[rows[first]]
    counts = np.bincount(labels)
    spare = np.minimum(np.maximum(counts - 1, 0), np.bincount(labels[~barred], minlength=len(counts)))
    quotas = np.minimum(np.floor(counts * share + 1e-9).astype(int), spare)
    short = math.ceil(len(digests) * share - 1e-9) - quotas.sum()
    by_remainder = np.argsort(quotas - counts * share, kind="stable")
    quotas[by_remainder[(quotas < spare)[by_remainder]][:short]] += 1

    order = np.lexsort((random.permutation(len(digests)), barred, labels))  # by class, shuffled within each
    rank_in_class = np.arange(len(order)) - (np.cumsum(counts) - counts)[labels[order]]
    held = np.isin(dataset.digests[rows], digests[order[rank_in_class < quotas[labels[order]]]])
    return rows[~held], rows[held]

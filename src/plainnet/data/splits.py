"""Hold images out for validation and test: seeded, stratified, and never parting copies or a group."""

import base64
import math
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from plainnet.data.dataset import UNSPLIT, Dataset
from plainnet.errors import PlainnetError
from plainnet.terminal import abridged, so_many, warn

TEST_SHARE = 0.2
FOLDS = 5
CROSS_VALIDATION = "cross-validation"
NEVER_HELD_OUT = -1
HELD_OUT = ("test", "validation")


def pack(values: np.ndarray, kind: str = "<u8") -> str:
    """An array as text, for a saved record."""
    return base64.b64encode(values.astype(kind).tobytes()).decode()


def unpack(packed: str, kind: str = "<u8") -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed, validate=True), kind)


@dataclass(frozen=True)
class Split:
    """The images of each split by their packed signatures, so that it is found again whatever they are called."""

    train: str
    validation: str
    test: str | None = None
    """None in files of format 1, where the test images are those that are in no other split."""
    groups: str = ""
    """Those that have an image in `train`."""

    def __post_init__(self) -> None:
        for packed in vars(self).values():
            unpack(packed or "")

    @classmethod
    def of(cls, dataset: Dataset, splits: dict[str, np.ndarray]) -> Self:
        rows = (splits.get(name, np.arange(0)) for name in ("train", "validation", "test"))
        train, validation, test = (pack(np.unique(dataset.signatures(own))) for own in rows)
        return cls(train, validation, test, pack(dataset.groups_of(splits["train"])))

    def find(self, dataset: Dataset, name: str) -> np.ndarray:
        """For each image, whether it is in the split `name`."""
        if (packed := getattr(self, name)) is None:
            return ~dataset.related(self.find(dataset, "train") | self.find(dataset, "validation"))
        return dataset.among(unpack(packed))

    def share_found(self, dataset: Dataset, name: str) -> float:
        """Of its signatures. An image saved in another format keeps one of its two."""
        signatures = unpack(getattr(self, name) or "")
        return np.isin(signatures, dataset.signatures(np.arange(len(dataset.images)))).sum() / max(1, len(signatures))


def default_validation_share(images: int) -> float:
    """A hundredth, or enough for 500 images, but never more than a tenth."""
    return min(0.1, max(0.01, 500 / images))


def has_held_out_split(dataset: Dataset) -> bool:
    return any(name in dataset.splits for name in HELD_OUT)


def make_splits(
    dataset: Dataset,
    seed: int,
    validation_share: float | None = None,
    trained_on: np.ndarray | None = None,
    recorded: Split | None = None,
    test_share: float | None = None,
) -> dict[str, np.ndarray]:
    """The rows for train, validation and test. Splits that the data declares are kept, and empty ones left out.

    `trained_on` holds the signatures of images that the starting weights have seen. They are never held out.
    With a `recorded` split, nothing is drawn.
    """
    seen = seen_before(dataset, trained_on)
    if test_share and "test" in dataset.splits:
        raise PlainnetError("The data declares its own test split. Leave out --test.")
    splits = {"train" if name == UNSPLIT else name: rows for name, rows in dataset.splits.items()}
    if "train" not in splits:
        raise PlainnetError(f"The data has no training images, only: {', '.join(splits)}.")
    if dataset.targets is None and len(np.unique(dataset.labels[splits["train"]])) < 2:
        raise PlainnetError(
            f"Training needs at least two classes, and the data has one: {dataset.classes[dataset.labels[0]]}. "
            "If the labels are in the files' names, use --label-pattern."
        )
    if recorded is not None:
        splits = _as_recorded(dataset, splits, recorded)
    for name in (name for name in HELD_OUT if name in splits):
        splits[name] = unseen(splits[name], seen, name)
        _keep_apart(dataset, splits, name)

    random = np.random.default_rng(seed)
    if test_share is None:
        test_share = 0 if has_held_out_split(dataset) else TEST_SHARE
    if recorded is None and test_share:
        splits["train"], splits["test"] = _hold_out(dataset, splits["train"], test_share, random, seen)
        if splits["test"].size == 0:
            raise _nothing_to_hold_out(dataset)
    if recorded is None and "validation" not in splits:
        share = default_validation_share(len(splits["train"])) if validation_share is None else validation_share
        splits["train"], splits["validation"] = _hold_out(dataset, splits["train"], share, random, seen)
    return {name: splits[name] for name in ("train", "validation", "test") if len(splits.get(name, ()))}


def seen_before(dataset: Dataset, trained_on: np.ndarray | None) -> np.ndarray:
    return dataset.related(dataset.among(np.zeros(0, np.uint64) if trained_on is None else trained_on))


def _nothing_to_hold_out(dataset: Dataset) -> PlainnetError:
    needs = "images from two groups" if dataset.groups else "two different images"
    cure = " If the groups and copies that were found do not matter, use --group none." * _has_relatives(dataset)
    return PlainnetError(f"No image can be held out for testing. Some class needs {needs}, one of them new.{cure}")


def make_folds(
    dataset: Dataset, rows: np.ndarray, count: int, seed: int, trained_on: np.ndarray | None = None
) -> np.ndarray:
    """The fold of each of these rows, from 0, or NEVER_HELD_OUT. Too few groups make fewer folds."""
    from sklearn.model_selection import StratifiedGroupKFold

    folds = np.full(len(rows), NEVER_HELD_OUT)
    free = np.flatnonzero(~seen_before(dataset, trained_on)[rows])
    free = free[np.argsort(dataset.digests[rows[free]], kind="stable")]  # so that no name or order affects it
    units = dataset.units[rows]
    strata = dataset.strata[rows]
    count = min(count, len(np.unique(units[free])), int(np.bincount(strata[free], minlength=1).max()))
    if count > 1:
        drawn = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
        with warnings.catch_warnings(action="ignore"):  # of classes with fewer images than there are folds
            for fold, (_, held) in enumerate(drawn.split(free, strata[free], units[free])):
                folds[free[held]] = fold
    elif len(free):
        folds[free] = 0 if len(free) < len(rows) else NEVER_HELD_OUT
    for fold in range(folds.max() + 1) if dataset.targets is None else ():  # no fold takes all of a class with it
        is_last = (folds == fold) & ~np.isin(strata, strata[folds != fold])
        folds[np.isin(units, units[is_last])] = NEVER_HELD_OUT
    if not (is_held := folds != NEVER_HELD_OUT).any():
        raise _nothing_to_hold_out(dataset)
    if dataset.targets is None and (unscored := np.setdiff1d(strata, strata[is_held])).size:
        names = abridged([dataset.classes[label] for label in unscored])
        warn(f"These classes have too few different images or groups to be held out, and are not scored: {names}.")
    folds[is_held] = np.unique(folds[is_held], return_inverse=True)[1]
    return folds


def splits_of_fold(
    dataset: Dataset, splits: dict[str, np.ndarray], is_held: np.ndarray, seed: int, validation_share: float | None
) -> dict[str, np.ndarray]:
    """`is_held` is for each training image. Those become the test split, and validation images come from the rest."""
    own = splits | {"train": splits["train"][~is_held], "test": splits["train"][is_held]}
    if "validation" not in own:
        share = default_validation_share(len(own["train"])) if validation_share is None else validation_share
        barred = np.zeros(len(dataset.images), bool)
        own["train"], own["validation"] = _hold_out(dataset, own["train"], share, np.random.default_rng(seed), barred)
    return {name: rows for name, rows in own.items() if len(rows)}


def _as_recorded(dataset: Dataset, declared: dict[str, np.ndarray], recorded: Split) -> dict[str, np.ndarray]:
    """New images join the training set, unless they belong with one that is held out."""
    splits = {"train": declared["train"]}
    for name in HELD_OUT:
        if name == "test" and recorded.test is None and "validation" in declared and name not in declared:
            continue  # that run reported on its validation images
        place = declared.get(name, declared["train"])
        is_held = recorded.find(dataset, name)
        if getattr(recorded, name) and not is_held[place].any():
            raise PlainnetError(
                f"The data has none of the {name} images of --split. Give the data that it was made on."
            )
        if is_held[place].any():
            splits[name] = place[is_held[place]]
        if name not in declared:
            splits["train"] = splits["train"][~dataset.related(is_held)[splits["train"]]]
    if len(splits) == 1 or not splits["train"].size:
        raise PlainnetError("--split does not divide this data in two. Give the data that it was made on.")
    return splits


def fewer(dataset: Dataset, rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """So many of the rows, with the classes in proportion and none left out. A smaller draw is part of a larger."""
    labels = dataset.strata[rows]
    counts = np.bincount(labels)
    if not isinstance(count, int) or not np.count_nonzero(counts) <= count <= len(rows):
        limits = f"from {np.count_nonzero(counts):,} (one for each class) to {len(rows):,}"
        raise PlainnetError(f"train_images must be {limits}, not {count}.")
    order, rank_in_class = _by_class(labels, np.random.default_rng([seed, 4]).permutation(len(rows)))
    share_of_class = rank_in_class / counts[labels[order]]
    return rows[np.sort(order[np.argsort(share_of_class, kind="stable")[:count]])]


def unseen(rows: np.ndarray, seen: np.ndarray, split: str) -> np.ndarray:
    """A held-out split, less the images that the model has trained on."""
    if seen[rows].all():
        raise PlainnetError(
            f"The model has trained on every image of the {split} split, or on its copy or group. "
            "To score them anyway, use --split all. If the groups only share their names, use --group none."
        )
    if count := seen[rows].sum():
        warn(f"The model has trained on {count:,} of the {split} images, or their copies or groups. They are left out.")
    return rows[~seen[rows]]


def _has_relatives(dataset: Dataset) -> bool:
    return bool(dataset.groups or len(dataset.near_copies))


def _keep_apart(dataset: Dataset, splits: dict[str, np.ndarray], held: str) -> None:
    """Take the copies and the groups of a declared split's images out of the splits that steer training."""
    if is_copy_of(dataset, splits[held], splits["train"]) and is_copy_of(dataset, splits["train"], splits[held]):
        warn(f"The {held} images are duplicates of the training images, so their score is a training score.")
        return  # the usual check that a network can overfit
    is_related = dataset.related(splits[held])
    taught = dataset.labels[splits["train"]]
    for name in (name for name in ("train", "validation") if name in splits and name != held):
        if (leaving := splits[name][is_related[splits[name]]]).size:
            count = (
                f"{len(leaving):,} copies or group mates"
                if _has_relatives(dataset)
                else so_many(len(leaving), "duplicate")
            )
            warn(f"Left out of {name}: {count} of {held} images, such as {dataset.names[leaving[0]]}.")
        splits[name] = splits[name][~is_related[splits[name]]]
    if (untaught := np.setdiff1d(dataset.labels[splits[held]], dataset.labels[splits["train"]])).size:
        label = dataset.classes[untaught[0]]
        if untaught[0] in taught and _has_relatives(dataset):
            raise PlainnetError(
                f"Every training image of {label!r} shares a group ({', '.join(dataset.groups) or 'copies'}) with the "
                f"{held} split, which would flatter the score. To keep the data's own splits anyway, use --group none."
            )
        raise PlainnetError(
            f"The class {label!r} is in the {held} split but has no training images of its own. "
            "Add some, or check how its name is spelt."
        )


def is_copy_of(dataset: Dataset, rows: np.ndarray, others: np.ndarray) -> bool:
    return bool(np.isin(dataset.pixel_digests[rows], dataset.pixel_digests[others]).all())


def _hold_out(
    dataset: Dataset, rows: np.ndarray, share: float, random: np.random.Generator, barred: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and the rows held out. Every class keeps at least one image."""
    units, first, owners = np.unique(dataset.units[rows], return_index=True, return_inverse=True)
    draw = random.permutation(len(units))
    labels = dataset.strata[rows]
    if not dataset.groups:
        held = _choose_images(labels[first], share, draw, barred[rows[first]])[owners]
    else:
        held = _choose_groups(labels, owners, share, draw[~barred[rows[first]][draw]])
    held &= ~np.isin(owners, owners[~np.isin(labels, labels[~held])])  # a copy under another label may be its last
    return rows[~held], rows[held]


def _choose_images(labels: np.ndarray, share: float, draw: np.ndarray, barred: np.ndarray) -> np.ndarray:
    counts = np.bincount(labels)
    spare = np.minimum(np.maximum(counts - 1, 0), np.bincount(labels[~barred], minlength=len(counts)))
    quotas = np.minimum(np.floor(counts * share + 1e-9).astype(int), spare)
    short = math.ceil(len(labels) * share - 1e-9) - quotas.sum()
    by_remainder = np.argsort(quotas - counts * share, kind="stable")
    quotas[by_remainder[(quotas < spare)[by_remainder]][:short]] += 1

    order, rank_in_class = _by_class(labels, draw, barred)
    return (rank_in_class < quotas[labels[order]])[np.argsort(order)]


def _by_class(labels: np.ndarray, *keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order by class and then by the keys, the last one first; and the rank in its class of each in that order."""
    order = np.lexsort((*keys, labels))
    counts = np.bincount(labels)
    return order, np.arange(len(order)) - (np.cumsum(counts) - counts)[labels[order]]


def _choose_groups(labels: np.ndarray, owners: np.ndarray, share: float, candidates: np.ndarray) -> np.ndarray:
    """Take each group in turn if that brings the classes nearer their shares, or brings in one that is missing."""
    counts = np.bincount(labels)
    members = np.split(labels[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners)))
    taken = np.zeros_like(counts)
    chosen = []
    for group in candidates if share else ():
        own, added = np.unique(members[group], return_counts=True)
        before = taken[own] / counts[own]
        after = (taken[own] + added) / counts[own]
        is_nearer = np.sum((after - share) ** 2) < np.sum((before - share) ** 2)
        if (after < 1).all() and (is_nearer or (not before.any() and (after <= 0.5).all())):
            taken[own] += added
            chosen.append(group)
    return np.isin(owners, chosen)

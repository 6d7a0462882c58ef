"""What may be wrong with a data set, and how it was read."""

import warnings

import numpy as np

from plainnet.data.dataset import Dataset, Finding, finding
from plainnet.terminal import say, so_many, warn

_ODD_SIZE = 4  # times the usual side or shape
_FEWEST_IMAGES_TO_JUDGE = 20
_MOST_IMAGES_JUDGED = 10_000
_MOST_LONE_CLASSES = 10
_SHORTCUT = 0.5  # of the way from chance to no mistakes


def describe_groups(dataset: Dataset) -> str:
    signals = [*dataset.groups, *["copies"] * bool(len(dataset.near_copies))]
    groups = so_many(len(np.unique(dataset.units)), "group")
    return f"{groups}, by {' and '.join(signals)}. Each stays on one side of a split" if signals else ""


def tell(dataset: Dataset) -> None:
    """In brief. Unreadable files have been named already."""
    for line in filter(None, [*dataset.notes, describe_groups(dataset)]):
        say(line)
    for each in findings(dataset):
        if each.kind != "unreadable":
            (say if each.kind in ("copies", "odd size") else warn)(each.message)


def findings(dataset: Dataset) -> list[Finding]:
    found = list(dataset.findings)

    def add(kind: str, what: str, rows: np.ndarray) -> None:
        if len(rows):
            found.append(finding(kind, what, [dataset.names[row] for row in rows]))

    if skipped := dataset.skipped:
        found.append(finding("unreadable", "Skipped", [f"{name} ({reason})" for name, reason in skipped], "file"))
    sides = np.log(dataset.sizes)
    is_odd = [abs(own - np.median(own)) > np.log(_ODD_SIZE) for own in (sides.mean(1), sides[:, 0] - sides[:, 1])]
    add("odd size", "Of a very different size or shape", np.flatnonzero(np.any(is_odd, 0)))
    copies = dataset.duplicates()
    targets = dataset.labels if dataset.targets is None else dataset.targets
    add("copies", f"Copies of each other, in {so_many(len(copies), 'set')}", np.concatenate([np.arange(0), *copies]))
    conflicts = [rows for rows in copies if (targets[rows] != targets[rows[0]]).any()]
    add("conflicting labels", "Copies with different labels", np.concatenate([np.arange(0), *conflicts]))
    sizes = np.bincount(dataset.labels)
    if dataset.targets is None and len(sizes) > _MOST_LONE_CLASSES and np.median(sizes) <= 1:
        found.append(Finding("lone images", "Most classes have only one image. Check that these are the labels."))
    return found + (_shortcuts(dataset) if dataset.targets is None else [])


def _shortcuts(dataset: Dataset) -> list[Finding]:
    """A label that the size or the file type predicts can be learnt from blur or compression alone."""
    rows = np.argsort(dataset.digests)[:_MOST_IMAGES_JUDGED]
    suffixes = [
        dataset.names[row].lower().rpartition(".")[2].replace("jpeg", "jpg").replace("tiff", "tif") for row in rows
    ]
    types = np.unique([suffix if suffix.isalnum() else "" for suffix in suffixes], return_inverse=True)[1]
    width, height = dataset.sizes[rows].T
    clues = {"Image size": np.stack([width, height, width / height], 1), "File type": types[:, None]}
    labels = dataset.labels[rows]
    folds = dataset.units[rows] % np.uint64(3)
    classes = len(np.unique(labels))
    found = []
    for name, features in clues.items():
        if len(rows) >= _FEWEST_IMAGES_TO_JUDGE and classes > 1 < len(np.unique(folds)) and np.ptp(features, 0).any():
            score = _balanced_accuracy(features, labels, folds)
            if score - 1 / classes > max(_SHORTCUT * (1 - 1 / classes), 1.5 / len(rows) ** 0.5):
                figures = f"{score:.0%} balanced accuracy, where chance is {1 / classes:.0%}"
                found.append(
                    Finding("shortcut", f"{name} alone predicts the label ({figures}). A model may learn that.")
                )
    return found


def _balanced_accuracy(features: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    """Of a small tree, on images whose groups it has not seen."""
    from sklearn.tree import DecisionTreeClassifier

    weights = 1 / np.bincount(labels)[labels]
    is_right = np.zeros(len(labels), bool)
    for fold in np.unique(folds):
        tree = DecisionTreeClassifier(max_leaf_nodes=64, min_samples_leaf=2, random_state=0)
        with warnings.catch_warnings(action="ignore"):  # of many classes with few images
            tree.fit(features[folds != fold], labels[folds != fold], weights[folds != fold])
        is_right[folds == fold] = tree.predict(features[folds == fold]) == labels[folds == fold]
    return float(np.average(is_right, weights=weights))

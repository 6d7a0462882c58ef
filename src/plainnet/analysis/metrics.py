"""One table of images, labels and probabilities, and every figure that is read from it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np

from plainnet.data.dataset import Dataset

_Z = 1.959964  # for 95%


class Score(TypedDict):
    split: str
    images: int
    top1: float
    top5: float
    top1_interval: list[float]
    balanced_top1: float
    skipped: int


class ClassFigures(NamedTuple):
    """Each has an entry for every class of the model. It is NaN where it would divide by zero."""

    images: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    specificity: np.ndarray
    f1: np.ndarray
    auc: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    dataset: Dataset
    split: str
    rows: np.ndarray
    """Of the data set."""
    classes: list[str]
    """The model's."""
    labels: np.ndarray
    probabilities: np.ndarray
    """(images, classes)."""

    @cached_property
    def predicted(self) -> np.ndarray:
        """Of tied classes the first wins, as in predict."""
        return self.probabilities.argmax(1)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @cached_property
    def label_probabilities(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.labels)), self.labels]

    def score(self) -> Score:
        truth, earlier = self.label_probabilities[:, None], np.arange(len(self.classes)) < self.labels[:, None]
        ranks = ((self.probabilities > truth) | ((self.probabilities == truth) & earlier)).sum(1)
        images = np.bincount(self.labels)
        return Score(
            split=self.split,
            images=len(self.labels),
            top1=float(self.correct.mean()),
            top5=float((ranks < 5).mean()),
            top1_interval=list(wilson_interval(self.correct, self.dataset.units[self.rows])),
            balanced_top1=float(np.mean(np.bincount(self.labels, self.correct)[images > 0] / images[images > 0])),
            skipped=len(self.dataset.skipped),
        )

    def confusions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The label, the prediction and the count of each cell of the confusion matrix that is not empty."""
        cells, counts = np.unique(self.labels * len(self.classes) + self.predicted, return_counts=True)
        return *np.divmod(cells, len(self.classes)), counts

    @np.errstate(invalid="ignore")
    def by_class(self) -> ClassFigures:
        """Each class against all the others."""
        counted = (self.labels, self.predicted, self.labels[self.correct])
        images, guesses, hits = (np.bincount(labels, minlength=len(self.classes)) for labels in counted)
        others = len(self.labels) - images
        return ClassFigures(
            images=images,
            precision=hits / guesses,
            recall=hits / images,
            specificity=(others - (guesses - hits)) / others,
            f1=2 * hits / (images + guesses),
            auc=np.array([_auc(column, self.labels == label) for label, column in enumerate(self.probabilities.T)]),
        )

    def worst_mistakes(self, most: int) -> np.ndarray:
        """Positions in this table, by how little probability the true class got."""
        wrong = np.flatnonzero(~self.correct)
        return wrong[np.argsort(self.label_probabilities[wrong], kind="stable")[:most]]


def wilson_interval(correct: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """For the share that is correct. Images of one unit tend to fail together, so they count for fewer."""
    share, (_, owners) = float(correct.mean()), np.unique(units, return_inverse=True)
    variance = float(np.sum(np.bincount(owners, correct - share) ** 2)) / len(correct) ** 2
    count = min(len(correct), share * (1 - share) / variance) if variance > 1e-18 else int(owners.max()) + 1
    middle, reach = share + _Z**2 / (2 * count), _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    return max(0.0, (middle - reach) / (1 + _Z**2 / count)), min(1.0, (middle + reach) / (1 + _Z**2 / count))


def _auc(scores: np.ndarray, is_member: np.ndarray) -> float:
    """The chance that a member outscores a stranger, ties counting half."""
    members, strangers = scores[is_member], np.sort(scores[~is_member])
    if not len(members) or not len(strangers):
        return math.nan
    beaten = strangers.searchsorted(members, "left") + strangers.searchsorted(members, "right")
    return float(beaten.sum()) / (2 * len(members) * len(strangers))

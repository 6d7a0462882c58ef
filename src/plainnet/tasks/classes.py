"""Each image has one class, and the network an output for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.data.dataset import Dataset
from plainnet.tasks import intervals
from plainnet.tasks.base import (
    Figures,
    Loss,
    OutputsFor,
    Score,
    Task,
    against_the_rest,
    bisect_temperature,
    calibration,
)
from plainnet.terminal import warn

_UNEVEN = 2  # the commonest class over the rarest
_FEWEST_IMAGES_TO_JUDGE_CHANCE = 20
_LOGITS_IN_A_SCORE = 8.0  # about as many, so that the temperature's range is enough for the rest


class CrossEntropy(Loss):
    """With `balanced`, the network learns as if its classes were equally common (Menon et al., 2021).

    The logits are given the classes' log frequencies before the loss, so the network need not learn those itself.
    Labels are then smoothed towards the frequencies: an even smoothing would outweigh a rare class's own images.
    """

    def __init__(self, targets: Tensor, outputs: int, balanced: bool, device: torch.device) -> None:
        super().__init__(targets, outputs, balanced, device)
        self.frequencies = (targets.bincount(minlength=outputs) / len(targets)).to(device)
        self.prior = self.frequencies if balanced else torch.full_like(self.frequencies, 1 / outputs)
        self.offsets = (self.prior / self.prior.max()).log().nan_to_num(neginf=0.0)

    def __call__(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        log_probabilities = (logits + self.offsets).log_softmax(1)
        plain = F.nll_loss(log_probabilities, targets)
        return torch.lerp(plain, -(log_probabilities @ self.prior).mean(), smoothing) if smoothing else plain

    def summed_metric(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits.argmax(1) == targets).sum()

    def of_guessing(self, smoothing: float) -> float:
        return float(torch.special.entr(torch.lerp(self.frequencies, self.prior, smoothing).cpu()).sum())

    def least_squares(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        weights = 1 / self.prior.cpu()[targets]
        return F.one_hot(targets, len(self.prior)).float(), weights / weights.mean()

    def fit_temperature(self, logits: Tensor, targets: Tensor) -> float:
        """As in Platt's method the labels are doubted slightly, or a few right answers would ask for certainty."""
        images, classes = logits.shape
        doubt = 1 / (images + 2)
        expected = F.one_hot(targets, classes) * (1 - doubt) + doubt / classes
        offsets = self.offsets.cpu()
        return bisect_temperature(logits.double(), lambda scaled: (scaled + offsets).softmax(1) - expected)

    def fit_scaling(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        factor = _LOGITS_IN_A_SCORE / self.fit_temperature(_LOGITS_IN_A_SCORE * scores, targets)
        return torch.full([scores.shape[1]], factor), torch.zeros(scores.shape[1])


@dataclass(frozen=True, kw_only=True)
class ClassScore(Score):
    top1: float
    top5: float
    top1_interval: list[float] | None = None
    top5_interval: list[float] | None = None
    balanced_top1: float | None = None
    balanced_top1_interval: list[float] | None = None
    auc: float | None = None
    auc_interval: list[float] | None = None

    def __str__(self) -> str:
        text = f"{self.split}: top-1 {self.top1:.2%}, top-5 {self.top5:.2%} on {self.images:,} images"
        if self.top1_interval is None:
            return text
        low, high = self.top1_interval
        return f"{text} (top-1's 95% interval {low:.1%} to {high:.1%}; balanced {self.balanced_top1:.2%})"


class Classes(Task):
    name = "classes"
    metric = headline = image_figure = "top1"
    metric_format = "6.2%"
    Loss = CrossEntropy
    Score = ClassScore

    def encode(self, dataset: Dataset, rows: np.ndarray, outputs_for: OutputsFor, outputs: int) -> Tensor:
        labels, places = np.unique(dataset.labels[rows], return_inverse=True)
        return torch.tensor(outputs_for([dataset.classes[label] for label in labels]), dtype=torch.long)[places]

    def is_uneven(self, dataset: Dataset, rows: np.ndarray) -> bool:
        _, counts = np.unique(dataset.labels[rows], return_counts=True)
        return bool(counts.max() >= _UNEVEN * counts.min())

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def per_image(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (self.decide(outputs) == targets).astype(float)

    def disagreement(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        own = outputs[np.arange(len(targets)), targets]
        return np.log(outputs.max(1) + 1e-30) - np.log(own + 1e-30)

    def describe(self, target: np.ndarray, names: Sequence[str]) -> str:
        return names[int(target)]

    def score(
        self, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray, names: Sequence[str], sensitivity: float
    ) -> Figures:
        predicted = self.decide(outputs)
        is_right = predicted == targets
        _warn_of_chance(float(is_right.mean()), *outputs.shape)
        own = np.take_along_axis(outputs, targets[:, None], 1)
        is_earlier = np.arange(len(names)) < targets[:, None]  # of tied classes the first wins, as in `predict`
        rank = np.sum((outputs > own) | ((outputs == own) & is_earlier), 1)
        by_class = []
        recalls = []
        areas = []
        for label in np.union1d(targets, predicted).tolist():
            scores = np.ascontiguousarray(outputs[:, label])
            counts, figures = against_the_rest(targets == label, predicted == label, scores, groups, sensitivity)
            by_class.append({"name": names[label], **counts, **intervals.named(**figures)})
            recalls.append(figures["recall"])
            areas.append(figures["auc"])
        headlines = intervals.named(
            top1=intervals.share(is_right, groups),
            top5=intervals.share(rank < 5, groups),
            balanced_top1=intervals.macro(recalls),
            auc=intervals.macro(areas),
        )
        return headlines | {"by_class": by_class, "calibration": calibration(outputs.max(1), is_right, groups)}


def _warn_of_chance(top1: float, images: int, classes: int) -> None:
    chance = 1 / classes
    margin = 2 * math.sqrt(chance * (1 - chance) / images) + 1 / images
    if images >= _FEWEST_IMAGES_TO_JUDGE_CHANCE and top1 <= chance + margin:
        warn(
            f"A top-1 of {top1:.1%} is no better than chance ({chance:.1%}). Either the model has not learnt, "
            "or its classes are in another order than assumed, or its preprocessing is wrong."
        )

"""What every task has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainnet.data.dataset import Dataset
from plainnet.tasks import intervals

Figures = dict[str, Any]
OutputsFor = Callable[[list[str]], list[int]]
"""Finds names among the model's outputs."""
MOST_PROBABILITY_COLUMNS = 100
_WIDEST_TEMPERATURE = 20
_CALIBRATION_BINS = 10


@dataclass(frozen=True, kw_only=True)
class Score:
    """A task adds its figures, each `X` with its `X_interval`."""

    split: str
    images: int
    skipped: int = 0
    temperature: float | None = None
    groups: int | None = None
    by_class: list[Figures] = field(default_factory=list, repr=False)
    calibration: list[Figures] = field(default_factory=list, repr=False)
    by_group: list[Figures] = field(default_factory=list, repr=False)
    """The worst first."""
    suspects: list[Figures] = field(default_factory=list, repr=False)
    """The likeliest errors among the labels."""

    def _shown(self, name: str, form: str) -> str:
        if (value := getattr(self, name)) is None:
            return "n/a"
        interval = getattr(self, f"{name}_interval")
        return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


class Loss(ABC):
    """Made from the training targets. While it trains, a network's outputs are in the loss's own units."""

    def __init__(self, targets: Tensor, outputs: int, balanced: bool, device: torch.device) -> None:
        self.scale = torch.ones(outputs, device=device)
        self.shift = torch.zeros(outputs, device=device)
        """The saved model's outputs are the network's times `scale`, plus `shift`."""

    @abstractmethod
    def __call__(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The batch's mean."""

    @abstractmethod
    def summed_metric(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The task's `metric`, so that batches add up."""

    @abstractmethod
    def of_guessing(self, smoothing: float) -> float:
        """The least that a network can score if it ignores its images."""

    @abstractmethod
    def least_squares(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """What a ridge regression is to fit, (images, outputs), and the weight of each image."""

    def fit_temperature(self, logits: Tensor, targets: Tensor) -> float:
        """The T for which logits / T are likeliest on these held-out images (Guo et al., 2017)."""
        return 1.0

    def fit_scaling(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The factor and the offset, for each output, that turn a ridge regression's held-out scores into logits."""
        return torch.ones(scores.shape[1]), torch.zeros(scores.shape[1])


def bisect_temperature(logits: Tensor, residuals: Callable[[Tensor], Tensor]) -> float:
    """`residuals` gives the probabilities less the labels. The loss is convex in 1 / T, so bisect on its slope."""
    high = math.log(_WIDEST_TEMPERATURE)
    low = -high
    for _ in range(30):
        middle = (low + high) / 2
        if torch.sum(residuals(logits / math.exp(middle)) * logits) > 0:
            low = middle
        else:
            high = middle
    return math.exp((low + high) / 2)


class Task(ABC):
    """`outputs` are activated, (images, outputs). `groups` numbers each image's group, from 0."""

    name: str
    output = "probability"
    """What an activated output is called."""
    metric: str
    """What is followed from epoch to epoch."""
    metric_format: str
    headline: str
    """The figure of `Score` by which `compare` judges. More is better."""
    image_figure: str
    """The figure that is the mean of `per_image`. Groups and pairs of models are set against each other by it."""
    is_more_better = True
    Loss: type[Loss]
    Score: type[Score]

    @abstractmethod
    def encode(self, dataset: Dataset, rows: np.ndarray, outputs_for: OutputsFor, outputs: int) -> Tensor:
        """The targets of these rows, for a model with so many outputs."""

    def is_uneven(self, dataset: Dataset, rows: np.ndarray) -> bool:
        return False

    @abstractmethod
    def activate(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def score(
        self, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray, names: Sequence[str], sensitivity: float
    ) -> Figures:
        """The task's own fields of `Score`, with `by_class` and `calibration`."""

    @abstractmethod
    def per_image(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray: ...

    def mean_of(self, values: np.ndarray, groups: np.ndarray) -> intervals.Estimate | None:
        """Of values that `per_image` gave."""
        return intervals.share(values, groups)

    @abstractmethod
    def disagreement(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """For each image, how firmly the model contradicts its label. It is positive if it does."""

    @abstractmethod
    def describe(self, target: np.ndarray, names: Sequence[str]) -> str:
        """One image's target as text."""

    @abstractmethod
    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """The targets that these outputs stand for."""

    def predict(self, outputs: np.ndarray, names: Sequence[str], wnids: Sequence[str] | None, top: int) -> Figures:
        """One image's entry in `predict`."""
        guesses = [
            {"label": names[index], "index": index, "probability": float(outputs[index])}
            | ({"wnid": wnids[index]} if wnids else {})
            for index in np.argsort(-outputs, kind="stable")[:top].tolist()
        ]
        return {"top": guesses}

    def as_text(self, prediction: Figures) -> str:
        return ", ".join(f"{guess['label']} ({guess['probability']:.1%})" for guess in prediction["top"])

    def as_cells(self, prediction: Figures) -> Figures:
        ranked = enumerate(prediction["top"], start=1)
        return {
            f"{key}_{rank}".removesuffix("_1"): guess[key] for rank, guess in ranked for key in ("label", "probability")
        }


def against_the_rest(
    is_true: np.ndarray, is_predicted: np.ndarray, scores: np.ndarray, groups: np.ndarray, sensitivity: float
) -> tuple[Figures, dict[str, intervals.Estimate | None]]:
    """One class or tag: its count and its highest threshold with that sensitivity, and then its figures."""
    members = np.sort(scores[is_true])[::-1]
    threshold = float(members[max(0, math.ceil(sensitivity * len(members) - 1e-9) - 1)]) if len(members) else None
    is_over = scores >= (threshold or 0)
    return {"images": len(members), "threshold": threshold}, {
        "precision": intervals.share(is_true, groups, is_predicted),
        "recall": intervals.share(is_predicted, groups, is_true),
        "specificity": intervals.share(~is_predicted, groups, ~is_true),
        "f1": intervals.f1(is_true, is_predicted, groups),
        "auc": intervals.auc(is_true, scores, groups),
        "average_precision": intervals.average_precision(is_true, scores, groups),
        "threshold_sensitivity": intervals.share(is_over, groups, is_true),
        "threshold_specificity": intervals.share(~is_over, groups, ~is_true & bool(len(members))),
    }


def calibration(probabilities: np.ndarray, came_true: np.ndarray, groups: np.ndarray) -> list[Figures]:
    """How often what was given each tenth of the range came true."""
    bins = (probabilities * _CALIBRATION_BINS).astype(np.int8).clip(max=_CALIBRATION_BINS - 1)
    return [
        {"probability": float(probabilities[inside].mean()), "count": int(inside.sum())}
        | intervals.named(observed=intervals.share(came_true, groups, inside))
        for inside in (bins == each for each in np.unique(bins))
    ]

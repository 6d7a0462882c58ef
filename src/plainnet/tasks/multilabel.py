"""Each image has any number of tags, and the network an output for each."""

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

_NEWTON_STEPS = 25


class BinaryCrossEntropy(Loss):
    """Summed over the tags. A logit of zero stands for the tag's frequency, so a new network starts from that."""

    def __init__(self, targets: Tensor, outputs: int, balanced: bool, device: torch.device) -> None:
        super().__init__(targets, outputs, balanced, device)
        self.frequencies = ((targets.sum(0) + 0.5) / (len(targets) + 1)).to(device)
        self.shift = self.frequencies.logit()

    def __call__(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        smoothed = torch.lerp(targets, self.frequencies, smoothing)
        return F.binary_cross_entropy_with_logits(logits + self.shift, smoothed, reduction="sum") / len(targets)

    def summed_metric(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ((logits + self.shift > 0) == targets).float().mean(1).sum()

    def of_guessing(self, smoothing: float) -> float:
        return float(F.binary_cross_entropy(self.frequencies, self.frequencies, reduction="sum"))

    def least_squares(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        return targets - self.frequencies.cpu(), torch.ones(len(targets))

    def fit_temperature(self, logits: Tensor, targets: Tensor) -> float:
        expected = torch.lerp(targets, self.frequencies.cpu(), 2 / (len(targets) + 2))
        shift = self.shift.cpu()
        return bisect_temperature(logits.double(), lambda scaled: (scaled + shift).sigmoid() - expected)

    def fit_scaling(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Platt's method for each tag, by damped Newton steps. No tag's order is reversed."""
        members = targets.sum(0)
        expected = torch.where(targets > 0, (members + 1) / (members + 2), 1 / (len(targets) - members + 2))
        spread = scores.square().mean(0).sqrt().clamp(min=1e-6)
        inputs = torch.stack([scores / spread, torch.ones_like(scores)], 2)
        fit = torch.zeros(scores.shape[1], 2)
        for _ in range(_NEWTON_STEPS):
            probabilities = ((inputs * fit).sum(2) + self.shift.cpu()).sigmoid()
            slope = torch.einsum("it,itk->tk", probabilities - expected, inputs)
            curvature = torch.einsum("itj,itk->tjk", inputs * (probabilities * (1 - probabilities))[..., None], inputs)
            step = torch.linalg.solve(curvature + 0.1 * torch.eye(2), slope)
            fit -= step / step.norm(dim=1, keepdim=True).clamp(min=1)
        return fit[:, 0].clamp(min=0.01) / spread, fit[:, 1] * (fit[:, 0] > 0)


@dataclass(frozen=True, kw_only=True)
class TagScore(Score):
    mean_ap: float | None
    mean_ap_interval: list[float] | None
    auc: float | None
    auc_interval: list[float] | None
    tag_accuracy: float
    tag_accuracy_interval: list[float]

    def __str__(self) -> str:
        figures = f"mean AP {self._shown('mean_ap', '.1%')}, AUC {self._shown('auc', '.3f')}"
        return f"{self.split}: {figures} on {self.images:,} images, with 95% intervals"


class Multilabel(Task):
    name = "multilabel"
    metric = image_figure = "tag_accuracy"
    metric_format = "6.2%"
    headline = "mean_ap"
    Loss = BinaryCrossEntropy
    Score = TagScore

    def encode(self, dataset: Dataset, rows: np.ndarray, outputs_for: OutputsFor, outputs: int) -> Tensor:
        """No image has a tag that the data never names."""
        assert dataset.targets is not None
        used = np.flatnonzero(dataset.targets[rows].any(0))
        targets = torch.zeros(len(rows), outputs)
        targets[:, outputs_for([dataset.classes[tag] for tag in used])] = torch.tensor(dataset.targets[rows][:, used])
        return targets

    def activate(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        return outputs > 0.5

    def per_image(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (self.decide(outputs) == targets).mean(1)

    def disagreement(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return abs(outputs - targets).max(1) - 0.5

    def describe(self, target: np.ndarray, names: Sequence[str]) -> str:
        return "|".join(names[tag] for tag in np.flatnonzero(target).tolist())

    def score(
        self, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray, names: Sequence[str], sensitivity: float
    ) -> Figures:
        by_tag = []
        precisions = []
        areas = []
        for name, is_true, scores in zip(names, targets.T > 0, np.ascontiguousarray(outputs.T), strict=True):
            counts, figures = against_the_rest(is_true, self.decide(scores), scores, groups, sensitivity)
            by_tag.append({"name": name, **counts, **intervals.named(**figures)})
            precisions.append(figures["average_precision"])
            areas.append(figures["auc"])
        owners = groups.repeat(len(names))
        headlines = intervals.named(
            mean_ap=intervals.macro(precisions),
            auc=intervals.macro(areas),
            tag_accuracy=intervals.share((self.decide(outputs) == targets).ravel(), owners),
        )
        bins = calibration(outputs.ravel(), targets.ravel() > 0, owners)
        return headlines | {"by_class": by_tag, "calibration": bins}

    def predict(self, outputs: np.ndarray, names: Sequence[str], wnids: Sequence[str] | None, top: int) -> Figures:
        tags = [names[tag] for tag in np.flatnonzero(self.decide(outputs)).tolist()]
        return {"tags": tags} | super().predict(outputs, names, wnids, top)

    def as_text(self, prediction: Figures) -> str:
        return f"{', '.join(prediction['tags']) or 'no tags'}; likeliest {super().as_text(prediction)}"

    def as_cells(self, prediction: Figures) -> Figures:
        return {"tags": "|".join(prediction["tags"])} | super().as_cells(prediction)

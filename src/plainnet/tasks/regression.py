"""Each image has one or more measurements, and the network an output for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.data.dataset import Dataset
from plainnet.errors import PlainnetError
from plainnet.tasks import intervals
from plainnet.tasks.base import Figures, Loss, OutputsFor, Score, Task

_LARGEST_SQUARED = 2.0  # in deviations. Beyond it gradients stop growing, as those of the recipes' other losses do


class HuberLoss(Loss):
    """On targets of zero mean and unit deviation."""

    def __init__(self, targets: Tensor, outputs: int, balanced: bool, device: torch.device) -> None:
        deviation, mean = torch.std_mean(targets.double(), 0, correction=0)
        self.scale = deviation.where(deviation > 0, 1).float().to(device)
        self.shift = mean.float().to(device)
        self._guessing = float(self(torch.zeros_like(targets, device=device), targets.to(device)))

    def _standardised(self, targets: Tensor) -> Tensor:
        return (targets - self.shift.to(targets.device)) / self.scale.to(targets.device)

    def __call__(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return F.huber_loss(logits, self._standardised(targets), delta=_LARGEST_SQUARED)

    def summed_metric(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Against the training images' variance."""
        return (1 - (logits - self._standardised(targets)).square().mean(1)).sum()

    def of_guessing(self, smoothing: float) -> float:
        return self._guessing

    def least_squares(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._standardised(targets), torch.ones(len(targets))


@dataclass(frozen=True, kw_only=True)
class RegressionScore(Score):
    mae: float
    mae_interval: list[float] | None
    r2: float | None
    r2_interval: list[float] | None

    def __str__(self) -> str:
        figures = f"R2 {self._shown('r2', '.3f')}, mean absolute error {self._shown('mae', '.4g')}"
        return f"{self.split}: {figures} on {self.images:,} images, with 95% intervals"


class Regression(Task):
    name = "regression"
    output = "value"
    metric = headline = "r2"
    metric_format = "6.3f"
    image_figure = "mae"
    is_more_better = False
    Loss = HuberLoss
    Score = RegressionScore

    def encode(self, dataset: Dataset, rows: np.ndarray, outputs_for: OutputsFor, outputs: int) -> Tensor:
        """A lone measurement may go by any name."""
        assert dataset.targets is not None
        if len(dataset.classes) != outputs:
            raise PlainnetError(
                f"The model gives {outputs} values, and the data {len(dataset.classes)}. Check --label."
            )
        order = [0] if outputs == 1 else np.argsort(outputs_for(list(dataset.classes)))
        return torch.tensor(dataset.targets[rows][:, order])

    def activate(self, logits: Tensor) -> Tensor:
        return logits

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def per_image(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return abs(outputs.astype(float) - targets).mean(1)

    def mean_of(self, values: np.ndarray, groups: np.ndarray) -> intervals.Estimate:
        return intervals.positive(float(values.mean()), (values - values.mean()) / len(values), groups)

    def disagreement(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors = abs(outputs.astype(float) - targets)
        return (errors / errors.mean(0).clip(1e-30)).max(1)

    def describe(self, target: np.ndarray, names: Sequence[str]) -> str:
        return ", ".join(f"{name} {value:.5g}" for name, value in zip(names, target, strict=True))

    def score(
        self, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray, names: Sequence[str], sensitivity: float
    ) -> Figures:
        def figures(columns: slice) -> Figures:
            own = outputs[:, columns], targets[:, columns].astype(float)
            return intervals.named(mae=self.mean_of(self.per_image(*own), groups), r2=_r2(*own, groups))

        by_value = [
            {"name": name, "images": len(targets), **figures(slice(index, index + 1))}
            for index, name in enumerate(names)
        ]
        return figures(slice(None)) | {"by_class": by_value}

    def predict(self, outputs: np.ndarray, names: Sequence[str], wnids: Sequence[str] | None, top: int) -> Figures:
        return {"values": dict(zip(names, outputs.tolist(), strict=True))}

    def as_text(self, prediction: Figures) -> str:
        return self.describe(np.array([*prediction["values"].values()]), list(prediction["values"]))

    def as_cells(self, prediction: Figures) -> Figures:
        return {f"predicted({name})": value for name, value in prediction["values"].items()}


def _r2(outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> intervals.Estimate | None:
    """The share of the variance that is explained, averaged over the measurements that vary."""
    if not (varies := np.ptp(targets, 0) > 0).any():
        return None
    errors = np.square(outputs - targets)[:, varies]
    spreads = np.square(targets - targets.mean(0))[:, varies]
    ratios = errors.sum(0) / spreads.sum(0)
    left = intervals.positive(float(ratios.mean()), ((errors - ratios * spreads) / spreads.sum(0)).mean(1), groups)
    return intervals.Estimate(1 - left.value, 1 - left.high, 1 - left.low, -left.influence)

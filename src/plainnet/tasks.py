"""What a target is: its encoding, loss, activation and metrics. No other module looks inside one, but the report."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.data.dataset import Dataset
from plainnet.terminal import warn

_Z = 1.959964  # for 95%
_UNEVEN = 2  # the commonest class over the rarest
_WIDEST_TEMPERATURE = 20
_FEWEST_IMAGES_TO_JUDGE_CHANCE = 20


class CrossEntropy:
    """With `balanced`, the network learns as if its classes were equally common (Menon et al., 2021).

    The logits are given the classes' log frequencies before the loss, so the network need not learn those itself.
    Labels are then smoothed towards the frequencies: an even smoothing would outweigh a rare class's own images.
    """

    def __init__(self, targets: Tensor, outputs: int, balanced: bool, device: torch.device) -> None:
        self.frequencies = (targets.bincount(minlength=outputs) / len(targets)).to(device)
        self.prior = self.frequencies if balanced else torch.full_like(self.frequencies, 1 / outputs)
        self.offsets = (self.prior / self.prior.max()).log().nan_to_num(neginf=0.0)

    def __call__(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The batch's mean."""
        log_probabilities = (logits + self.offsets).log_softmax(1)
        plain = F.nll_loss(log_probabilities, targets)
        return torch.lerp(plain, -(log_probabilities @ self.prior).mean(), smoothing) if smoothing else plain

    def of_guessing(self, smoothing: float) -> float:
        """The least that a network can score if it ignores its images: ln(classes), if the classes are even."""
        return float(torch.special.entr(torch.lerp(self.frequencies, self.prior, smoothing).cpu()).sum())

    def fit_temperature(self, logits: Tensor, targets: Tensor) -> float:
        """The T for which logits / T are likeliest on these held-out images (Guo et al., 2017).

        As in Platt's method the labels are doubted slightly. Otherwise a few images that are all classified correctly
        would ask for infinite confidence.
        """
        logits = logits.double()
        images, classes = logits.shape
        doubt = 1 / (images + 2)
        expected = F.one_hot(targets, classes) * (1 - doubt) + doubt / classes
        high = math.log(_WIDEST_TEMPERATURE)
        low = -high
        for _ in range(30):  # the loss is convex in 1 / T, so bisect on the sign of its slope
            middle = (low + high) / 2
            if torch.sum(((logits / math.exp(middle) + self.offsets.cpu()).softmax(1) - expected) * logits) > 0:
                low = middle
            else:
                high = middle
        return math.exp((low + high) / 2)


@dataclass(frozen=True, kw_only=True)
class ClassScore:
    split: str
    images: int
    top1: float
    top5: float
    top1_interval: list[float] | None = None
    balanced_top1: float | None = None
    skipped: int = 0
    temperature: float | None = None

    def __str__(self) -> str:
        text = f"{self.split}: top-1 {self.top1:.2%}, top-5 {self.top5:.2%} on {self.images:,} images"
        if self.top1_interval is None:
            return text
        low, high = self.top1_interval
        return f"{text} (top-1's 95% interval {low:.1%} to {high:.1%}; balanced {self.balanced_top1:.2%})"


class Classes:
    """Each image has one class, and the network an output for each."""

    name = "classes"
    metric = "top1"
    """The figure of `Score` that is followed from epoch to epoch, and compared. More is better."""
    metric_format = "6.2%"
    Loss = CrossEntropy
    Score = ClassScore

    def encode(self, dataset: Dataset, rows: np.ndarray, outputs_for: Callable[[list[str]], list[int]]) -> Tensor:
        """The targets of these rows. `outputs_for` finds names among the model's outputs."""
        labels, places = np.unique(dataset.labels[rows], return_inverse=True)
        return torch.tensor(outputs_for([dataset.classes[label] for label in labels]), dtype=torch.long)[places]

    def is_uneven(self, dataset: Dataset, rows: np.ndarray) -> bool:
        _, counts = np.unique(dataset.labels[rows], return_counts=True)
        return bool(counts.max() >= _UNEVEN * counts.min())

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def summed_metric(self, logits: Tensor, targets: Tensor) -> Tensor:
        """So that batches add up."""
        return (logits.argmax(1) == targets).sum()

    def score(self, outputs: np.ndarray, targets: np.ndarray, units: np.ndarray) -> dict[str, Any]:
        """The figures of `Score`, from activated outputs. Images that share a unit are not independent."""
        from sklearn import metrics

        images, classes = outputs.shape
        predicted = outputs.argmax(1)
        with warnings.catch_warnings(action="ignore"):  # of classes that the images lack
            top1 = float(metrics.accuracy_score(targets, predicted))
            balanced = float(metrics.balanced_accuracy_score(targets, predicted))
            # Reversed, so that of tied classes the first wins, as in `predict`.
            backwards = classes - 1 - targets, outputs[:, ::-1]
            top5 = float(metrics.top_k_accuracy_score(*backwards, k=5, labels=range(classes))) if classes > 5 else 1.0
        chance = 1 / classes
        margin = 2 * math.sqrt(chance * (1 - chance) / images) + 1 / images
        if images >= _FEWEST_IMAGES_TO_JUDGE_CHANCE and top1 <= chance + margin:
            warn(
                f"A top-1 of {top1:.1%} is no better than chance ({chance:.1%}). Either the model has not learnt, "
                "or its classes are in another order than assumed, or its preprocessing is wrong."
            )
        interval = wilson_interval(predicted == targets, units)
        return {"top1": top1, "top5": top5, "top1_interval": interval, "balanced_top1": balanced}

    def predict(
        self, outputs: np.ndarray, names: Sequence[str], wnids: Sequence[str] | None, top: int
    ) -> dict[str, Any]:
        """One image's entry in `predict`."""
        guesses = [
            {"label": names[index], "index": index, "probability": float(outputs[index])}
            | ({"wnid": wnids[index]} if wnids else {})
            for index in np.argsort(-outputs, kind="stable")[:top].tolist()
        ]
        return {"top": guesses}

    def as_text(self, prediction: dict[str, Any]) -> str:
        return ", ".join(f"{guess['label']} ({guess['probability']:.1%})" for guess in prediction["top"])

    def as_cells(self, prediction: dict[str, Any]) -> dict[str, Any]:
        ranked = enumerate(prediction["top"], start=1)
        return {
            f"{key}_{rank}".removesuffix("_1"): guess[key] for rank, guess in ranked for key in ("label", "probability")
        }


Task = Classes
"""Another task has the same members."""
TASKS: dict[str, Task] = {task.name: task for task in [Classes()]}


def wilson_interval(correct: np.ndarray, units: np.ndarray) -> list[float]:
    """For the share that is correct. Images of one unit tend to fail together, so they count for fewer."""
    share = float(correct.mean())
    _, owners = np.unique(units, return_inverse=True)
    variance = float(np.sum(np.bincount(owners, correct - share) ** 2)) / len(correct) ** 2
    count = min(len(correct), share * (1 - share) / variance) if variance > 1e-18 else int(owners.max()) + 1
    middle = share + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    return [max(0.0, (middle - reach) / (1 + _Z**2 / count)), min(1.0, (middle + reach) / (1 + _Z**2 / count))]

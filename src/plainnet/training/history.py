"""What each epoch leaves on record, and what is read from that record: the learning rate, and a stalled loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from plainnet.training.recipes import Recipe

_MOST_DIVISIONS = 3
_SHORTEST_PATIENCE = 3


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """Training figures are on the augmented batches, as they were met."""

    epoch: int
    learning_rate: float
    """At the epoch's last step."""
    train_loss: float
    train_top1: float
    validation_loss: float | None
    validation_top1: float | None
    seconds: float


@dataclass(frozen=True)
class Partway:
    """How far the epoch after the last whole one has got."""

    steps: int = 0
    loss: float = 0.0
    hits: float = 0.0
    """Both summed over the images so far."""
    seconds: float = 0.0


def rate_factor(recipe: Recipe, step: int, steps: int, history: Sequence[Epoch]) -> float:
    """The share of each full rate that step number `step` of `steps` uses."""
    progress = step / steps
    if recipe.schedule == "plateau":
        factor = 0.1 ** _plateaus(history, patience=max(_SHORTEST_PATIENCE, recipe.epochs // 15))
    else:
        factor = 1 - progress if recipe.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return factor * min(1, (step + 1) / (recipe.warm_up * steps + 1))


def _plateaus(history: Sequence[Epoch], patience: int) -> int:
    """How often the validation error has gone `patience` epochs without a new best. The loss breaks ties."""
    best, waited, plateaus = (math.inf, math.inf), 0, 0
    for row in history:
        if row.validation_top1 is None or row.validation_loss is None:
            standing = 1 - row.train_top1, row.train_loss
        else:
            standing = 1 - row.validation_top1, row.validation_loss
        best, waited = (standing, 0) if standing < best else (best, waited + 1)
        if waited == patience:
            waited, plateaus = 0, plateaus + 1
    return min(plateaus, _MOST_DIVISIONS)


def curves(history: Sequence[Epoch]) -> dict[str, list[float | None]]:
    """The part of the history that a model file keeps. It leaves out the clock, so equal runs give equal files."""
    names = ("train_loss", "train_top1", "validation_loss", "validation_top1")
    return {name: [getattr(row, name) for row in history] for name in names}

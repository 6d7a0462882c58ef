"""How a network is trained, as data."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from plainnet.data.augmentation import Augmentation
from plainnet.errors import PlainnetError

_FEWEST_STEPS_PER_EPOCH = 12
_SMALLEST_DEFAULT_BATCH = 16


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int
    batch_size: int
    optimiser: Literal["muon", "sgd"]
    """`sgd` trains everything alike. `muon` trains the filters, and leaves shifts and the head to SGD."""
    learning_rate: float
    momentum: float
    weight_decay: float
    """For a loss that is the batch's mean. Muon rescales its filters instead."""
    schedule: Literal["linear", "cosine"]
    """How every rate falls to zero."""
    label_smoothing: float
    initialisation: Literal["whitened", "pytorch"]
    norm_momentum: float
    """The weight of the latest batch in batch norm's running statistics."""
    augmentation: Augmentation

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 2)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise PlainnetError(f"{name} must be a whole number of at least {least}, not {value}.")
        if not 0 < self.learning_rate < 1e30:
            raise PlainnetError(f"learning_rate must be a positive number below 1e30, not {self.learning_rate}.")

    def rate_factor(self, progress: float) -> float:
        """The share of each initial rate that is left when `progress` (0 to 1) of the run is done."""
        return 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2


RECIPES = {
    # After David Page's cifar10-fast and Keller Jordan's airbench, on an unchanged VGG.
    "tuned": Recipe(
        epochs=10,
        batch_size=500,
        optimiser="muon",
        learning_rate=0.08,
        momentum=0.6,
        weight_decay=4e-5,
        schedule="linear",
        label_smoothing=0.2,
        initialisation="whitened",
        norm_momentum=0.4,
        augmentation=Augmentation(shift=2, border="reflect", mirror="alternate"),
    ),
    # The usual baseline, as in kuangliu/pytorch-cifar.
    "classic": Recipe(
        epochs=200,
        batch_size=128,
        optimiser="sgd",
        learning_rate=0.1,
        momentum=0.9,
        weight_decay=5e-4,
        schedule="cosine",
        label_smoothing=0.0,
        initialisation="pytorch",
        norm_momentum=0.1,
        augmentation=Augmentation(shift=4, border="black", mirror="random"),
    ),
}


def adapt_recipe(
    recipe: Recipe, images: int, mirror: bool, epochs: int | None, batch_size: int | None, learning_rate: float | None
) -> Recipe:
    """The recipe for a training set of this size, with the user's own settings on top."""
    if batch_size is None and recipe.optimiser == "muon":  # a short run needs enough steps, however few the images
        batch_size = min(recipe.batch_size, max(_SMALLEST_DEFAULT_BATCH, images // _FEWEST_STEPS_PER_EPOCH))
    given = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    adapted = replace(recipe, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
    if learning_rate is None and recipe.optimiser == "muon":  # its steps have a fixed length, however noisy the batch
        scaled = recipe.learning_rate * math.sqrt(min(adapted.batch_size, images) / recipe.batch_size)
        adapted = replace(adapted, learning_rate=round(scaled, 4))
    return adapted if mirror else replace(adapted, augmentation=replace(recipe.augmentation, mirror="never"))

"""How a network is trained, as data."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from plainnet.data.augmentation import Augmentation
from plainnet.data.batches import count_batches
from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.architectures import Architecture

RECIPE_NAMES = ("tuned", "classic", "paper")
_FEWEST_STEPS_PER_EPOCH = 12
_SHORT_RUN, _STEPS_IN_A_FULL_EPOCH = 8, 90  # epochs
_SMALLEST_DEFAULT_BATCH = 16
_IMAGES_FOR_FULL_FINE_TUNING, _FEWEST_FINE_TUNING_EPOCHS = 400, 3
_IMAGES_TO_START_A_HEAD, _IMAGES_PER_CLASS_TO_START_A_HEAD = 1000, 10
_MOST_IMAGES_FOR_A_HEAD = 100_000  # their features are held in memory


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int
    batch_size: int
    optimiser: Literal["muon_sgd", "muon_adam", "adam", "sgd", "clipped_sgd", "paper_sgd", "none"]
    """Muon trains the filters, and the optimiser named with it all else."""
    learning_rate: float
    momentum: float
    weight_decay: float
    """For a loss that is the batch's mean."""
    schedule: Literal["linear", "cosine", "plateau"]
    """Rates fall to zero along a line or a cosine, or to a tenth whenever the validation error stalls."""
    warm_up: float = 0.0
    """The share of the run over which rates first rise from zero."""
    label_smoothing: float = 0.0
    initialisation: Literal["default", "whitened", "unit_variance", "alexnet", "glorot"]
    standardise: bool = True
    """Whether pixels get unit variance. Otherwise they keep their range of 255 and only lose their mean."""
    norm_momentum: float = 0.1
    """The weight of the latest batch in batch norm's running statistics."""
    augmentation: Augmentation
    """Its lengths are for 32 pixels until `adapt_recipe` scales them. A cutout is the most that long runs grow to."""
    symmetric: bool = False
    """Whether every filter is tied to a twin that is its mirror image."""
    frozen: tuple[str, ...] = ()
    """Layers that keep their starting weights."""
    first_head_penalty: float | None = None
    last_head_penalty: float | None = None
    """If given, the head is fitted by itself before the first epoch or after the last, with this weight penalty."""
    balanced: bool = False
    """Whether the network learns as if its classes were equally common."""

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 2)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise PlainnetError(f"{name} must be a whole number of at least {least}, not {value}.")
        if not 0 < self.learning_rate < 1e30:
            raise PlainnetError(f"learning_rate must be a positive number below 1e30, not {self.learning_rate}.")


# After David Page's cifar10-fast and Keller Jordan's airbench, on an unchanged VGG.
TUNED = Recipe(
    epochs=10,
    batch_size=500,
    optimiser="muon_sgd",
    learning_rate=0.14,
    momentum=0.6,
    weight_decay=4e-5,
    schedule="linear",
    label_smoothing=0.2,
    initialisation="whitened",
    norm_momentum=0.4,
    augmentation=Augmentation(shift=2, border="reflect", mirror="alternate"),
)

# For the public sets, whose classes are known to survive a change of colour or a hidden patch. Others' may not.
TUNED_FOR_KNOWN_SETS = replace(
    TUNED, epochs=22, augmentation=replace(TUNED.augmentation, colour_jitter=0.15, cutout=14)
)

# Where some layer has no batch norm after it, the size of its weights matters: they are set once and never rescaled.
TUNED_UNNORMALISED = replace(
    TUNED,
    epochs=20,
    optimiser="muon_adam",
    learning_rate=0.035,
    momentum=0.8,
    weight_decay=0.12,
    warm_up=0.05,
    initialisation="unit_variance",
    augmentation=replace(TUNED.augmentation, shift=3),
)

TUNED_FROM_WEIGHTS = replace(
    TUNED,
    batch_size=32,
    optimiser="adam",
    learning_rate=3e-5,
    momentum=0.9,
    weight_decay=0.0,
    warm_up=0.1,
    label_smoothing=0.1,
    initialisation="default",
    norm_momentum=0.1,
)

# For trained networks that take photos. A fitted head sends back only the gradients that it cannot deal with itself.
# Fitted again at the end, without dropout's noise, it picks up the faint differences between images that look alike.
FINE_TUNING = replace(
    TUNED_FROM_WEIGHTS,
    batch_size=16,
    optimiser="clipped_sgd",
    learning_rate=0.006,
    first_head_penalty=3.0,
    last_head_penalty=0.1,
    augmentation=replace(TUNED.augmentation, zoom=1.5),
)

HEAD_ONLY = replace(
    TUNED_FROM_WEIGHTS,
    epochs=1,
    optimiser="none",
    label_smoothing=0.0,
    last_head_penalty=0.1,
    augmentation=Augmentation(shift=0, border="reflect", mirror="never"),
)

# The usual baseline, as in kuangliu/pytorch-cifar.
CLASSIC = Recipe(
    epochs=200,
    batch_size=128,
    optimiser="sgd",
    learning_rate=0.1,
    momentum=0.9,
    weight_decay=5e-4,
    schedule="cosine",
    initialisation="default",
    augmentation=Augmentation(shift=4, border="black", mirror="random"),
)

# Krizhevsky, Sutskever and Hinton (2012), sections 2, 4.1 and 5.
ALEXNET_PAPER = Recipe(
    epochs=90,
    batch_size=128,
    optimiser="paper_sgd",
    learning_rate=0.01,
    momentum=0.9,
    weight_decay=5e-4,
    schedule="plateau",
    initialisation="alexnet",
    standardise=False,
    augmentation=Augmentation(shift=4, border="reflect", mirror="random", crop_from="central square", colour_noise=0.1),
)

# Simonyan and Zisserman (2014), section 3.1.
VGG_PAPER = replace(
    ALEXNET_PAPER,
    epochs=74,
    batch_size=256,
    initialisation="glorot",
    augmentation=replace(ALEXNET_PAPER.augmentation, crop_from="whole"),
)


def choose_recipe(name: str, architecture: Architecture, from_weights: bool, is_known_set: bool) -> Recipe:
    check_choice("recipe", name, RECIPE_NAMES)
    all_normalised = architecture.batch_norm and not architecture.dense
    if name == "paper":
        return ALEXNET_PAPER if architecture.family == "alexnet" else VGG_PAPER
    if name == "classic":
        return CLASSIC if all_normalised and not from_weights else replace(CLASSIC, learning_rate=0.01)
    if from_weights:
        return TUNED_FROM_WEIGHTS
    if not all_normalised:
        return TUNED_UNNORMALISED
    return TUNED_FOR_KNOWN_SETS if is_known_set else TUNED


def images_for_head(recipe: Recipe, images: int, classes: int) -> tuple[int, int]:
    """How many of the training images the head is fitted on, first and last. The first fit need only be a start."""
    enough = max(_IMAGES_TO_START_A_HEAD, _IMAGES_PER_CLASS_TO_START_A_HEAD * classes)
    return (
        0 if recipe.first_head_penalty is None else min(images, enough),
        0 if recipe.last_head_penalty is None else min(images, _MOST_IMAGES_FOR_A_HEAD),
    )


def adapt_recipe(
    recipe: Recipe,
    images: int,
    size: int,
    mirror: bool,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
) -> Recipe:
    """The recipe for this many images of this size, with the user's own settings on top."""
    uses_muon = recipe.optimiser.startswith("muon")
    if batch_size is None and uses_muon:  # a short run needs enough steps, however few the images
        batch_size = min(recipe.batch_size, max(_SMALLEST_DEFAULT_BATCH, images // _FEWEST_STEPS_PER_EPOCH))
    if epochs is None and recipe.optimiser == "clipped_sgd":  # more images need fewer passes
        share = min(1, _IMAGES_FOR_FULL_FINE_TUNING / images) ** (1 / 3)
        epochs = max(_FEWEST_FINE_TUNING_EPOCHS, round(recipe.epochs * share))
    given = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    adapted = replace(recipe, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
    rate, augmentation = recipe.learning_rate, recipe.augmentation
    if recipe.optimiser == "muon_sgd":
        rate, augmentation = _for_length(adapted, images, rate)
    if learning_rate is None and uses_muon:  # its steps have a fixed length, however noisy the batch
        scaled = rate * math.sqrt(min(adapted.batch_size, images) / recipe.batch_size)
        adapted = replace(adapted, learning_rate=round(scaled, 4))
    augmentation = replace(augmentation, shift=augmentation.shift * size // 32, cutout=augmentation.cutout * size // 32)
    return replace(adapted, augmentation=augmentation if mirror else replace(augmentation, mirror="never"))


def _for_length(recipe: Recipe, images: int, rate: float) -> tuple[float, Augmentation]:
    """A longer run takes smaller steps, and needs more augmentation. Epochs of only a few steps count for less."""
    length = recipe.epochs * min(1, count_batches(images, recipe.batch_size) / _STEPS_IN_A_FULL_EPOCH)
    doublings, first = math.log2(max(1, length / _SHORT_RUN)), recipe.augmentation
    grown = replace(
        first,
        shift=first.shift + min(2, round(0.75 * doublings)),
        cutout=min(first.cutout, round(7 * doublings)),
    )
    return rate / 2 ** (doublings / 3), grown

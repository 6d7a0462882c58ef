"""How a network is trained: the presets, and how one is chosen and fitted to the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from plainnet.data.augmentation import Augmentation
from plainnet.data.batches import count_batches
from plainnet.data.dataset import Dataset
from plainnet.data.known import are_characters, mirroring_is_harmless
from plainnet.data.preprocessing import are_photos
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.nets.architectures import LARGEST_SMALL_INPUT, Architecture
from plainnet.nets.layers import Layer
from plainnet.tasks import TASKS
from plainnet.training.config import Config
from plainnet.training.layer_schedule import SHORT_RUN, Span, rate_gain, spans_for
from plainnet.training.symmetry import can_be_symmetric

_STEPS_IN_A_FULL_EPOCH = 90
_SMALLEST_DEFAULT_BATCH = 16
_FEWEST_EPOCHS = 3
_IMAGES_IN_A_LARGE_SET = 40_000
_IMAGES_TO_START_A_HEAD = 1000
_IMAGES_PER_CLASS_TO_START_A_HEAD = 10
_MOST_IMAGES_FOR_A_HEAD = 100_000  # their features are held in memory


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int
    batch_size: int
    optimiser: Literal["muon_sgd", "muon_adam", "adam", "sgd", "paper_sgd"]
    """Muon trains the filters, and the optimiser named with it all else."""
    learning_rate: float
    momentum: float
    weight_decay: float
    """For a loss that is the batch's mean."""
    schedule: Literal["linear", "cosine", "plateau"]
    """Rates fall to zero along a line or a cosine, or to a tenth whenever the validation error stalls."""
    descends: bool = True
    """False leaves only a ridge regression for the head."""
    clip_norm: float | None = None
    """The longest gradient, for all layers but the head."""
    head_rate_share: float | None = None
    """For SGD: the head's rate as a multiple of the others', which is then divided by the head's inputs."""
    warm_up: float = 0.0
    """The share of the run over which rates first rise from zero."""
    label_smoothing: float = 0.0
    initialisation: Literal["default", "whitened", "unit_variance", "alexnet", "glorot"]
    standardise: bool = True
    """Whether pixels get unit variance. Otherwise they keep their range of 255 and only lose their mean."""
    norm_momentum: float = 0.1
    """The weight of the latest batch in batch norm's running statistics."""
    augmentation: Augmentation
    """Its lengths are for 32 pixels until `recipe_for` scales them. A cutout is the most that long runs grow to."""
    symmetric: bool = False
    """Whether every filter is tied to a twin that is its mirror image."""
    copied_convs: int | None = None
    """A deeper network takes only so many convolutions from its starting weights, and its others stay random."""
    frozen: tuple[str, ...] = ()
    """Layers that keep their starting weights."""
    spans: dict[str, Span] = field(default_factory=dict)
    """The layer schedule. Convolutions that it leaves out train throughout."""
    photos: bool = False
    """Whether the images are taken for ordinary photos, whose labels survive a mirror or a change of colour."""
    first_head_penalty: float | None = None
    last_head_penalty: float | None = None
    """If given, the head is fitted by itself before the first epoch or after the last, with this weight penalty."""
    kept_views: int = 0
    """For so many augmented views of each image, the frozen stages' maps are computed once."""
    map_crop: float = 1.0
    """Training sees a random square of those maps, with this share of their side."""
    balanced: bool = False
    """Whether the network learns as if its classes were equally common."""
    fewest_steps: int | None = None
    """In an epoch. Fewer images get a smaller batch, and the rate follows the batch's square root."""
    grows_with_length: bool = False
    """Whether a longer run takes smaller steps, with more augmentation."""
    images_for_all_epochs: int | None = None
    """More images than this get fewer epochs."""
    epochs_for_few_images: int | None = None
    """A small set is soon learnt by heart, so it gets fewer epochs, down to these."""

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batch_size < 2 or not 0 < self.learning_rate <= 1e30:
            raise PlainnetError("epochs, batch_size or learning_rate is out of range")

    def late_layers(self) -> list[str]:
        return [name for name, span in self.spans.items() if span.start]

    def images_for_head(self, images: int, classes: int) -> tuple[int, int]:
        """How many of the training images the head is fitted on, first and last. The first fit need only be a start."""
        enough = max(_IMAGES_TO_START_A_HEAD, _IMAGES_PER_CLASS_TO_START_A_HEAD * classes)
        first = 0 if self.first_head_penalty is None else min(images, enough)
        last = 0 if self.last_head_penalty is None else min(images, _MOST_IMAGES_FOR_A_HEAD)
        return first, last


# After David Page's cifar10-fast and Keller Jordan's airbench, on an unchanged VGG.
TUNED = Recipe(
    epochs=24,
    batch_size=500,
    optimiser="muon_sgd",
    learning_rate=0.14,
    momentum=0.6,
    weight_decay=4e-5,
    schedule="linear",
    label_smoothing=0.2,
    initialisation="whitened",
    norm_momentum=0.4,
    fewest_steps=12,
    grows_with_length=True,
    epochs_for_few_images=10,
    augmentation=Augmentation(shift=2, border="reflect", mirror="alternate"),
)

# In other images, a change of colour or a hidden patch could take the evidence away.
TUNED_FOR_PHOTOS = replace(TUNED, augmentation=replace(TUNED.augmentation, colour_jitter=0.15, cutout=14))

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
    grows_with_length=False,
    epochs_for_few_images=None,
    augmentation=replace(TUNED.augmentation, shift=3),
)

# On small images such a network is short of steps, not of data, until the run is long.
TUNED_UNNORMALISED_SMALL = replace(
    TUNED_UNNORMALISED, batch_size=250, grows_with_length=True, augmentation=TUNED.augmentation
)

TUNED_FROM_WEIGHTS = replace(
    TUNED,
    epochs=10,
    batch_size=32,
    optimiser="adam",
    learning_rate=3e-5,
    momentum=0.9,
    weight_decay=0.0,
    warm_up=0.1,
    label_smoothing=0.1,
    initialisation="default",
    norm_momentum=0.1,
    fewest_steps=None,
    epochs_for_few_images=None,
    grows_with_length=False,
)

# For trained networks that take photos. A fitted head sends back only the gradients that it cannot deal with itself.
# Fitted again at the end, without dropout's noise, it picks up the faint differences between images that look alike.
FINE_TUNING = replace(
    TUNED_FROM_WEIGHTS,
    batch_size=16,
    optimiser="sgd",
    learning_rate=0.006,
    clip_norm=2.0,  # images unlike those that the weights know would otherwise undo them in a few steps
    head_rate_share=16.0,
    images_for_all_epochs=400,
    first_head_penalty=3.0,
    last_head_penalty=0.1,
    augmentation=replace(TUNED.augmentation, zoom=1.5),
)

# The pooled head takes maps of any size, so a crop of the frozen maps both augments and halves the work.
FINE_TUNING_POOLED = replace(
    FINE_TUNING,
    epochs=8,
    last_head_penalty=None,
    kept_views=4,
    map_crop=0.7,
    augmentation=replace(TUNED.augmentation, shift=0),
)

# An instrument's images are far from those that the weights know, and a crop may miss the evidence.
FINE_TUNING_POOLED_WHOLE = replace(
    FINE_TUNING_POOLED, optimiser="adam", learning_rate=1e-4, map_crop=1.0, last_head_penalty=0.1
)

HEAD_ONLY = replace(
    TUNED_FROM_WEIGHTS,
    epochs=1,
    descends=False,
    label_smoothing=0.0,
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
    copied_convs=4,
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


def recipe_for(
    config: Config, table: Architecture, layers: list[Layer], dataset: Dataset, rows: np.ndarray, start: Model | None
) -> Recipe:
    """For training these `layers` on these `rows`, with the user's own options on top."""
    photos = mirroring_is_harmless(dataset.classes) if config.photos is None else config.photos
    look_like_photos = are_photos(dataset.sizes[rows]) if config.photos is None else config.photos
    recipe = _preset(config, table, layers, start, photos, look_like_photos)
    if config.train_from is not None:
        recipe = replace(recipe, frozen=_frozen_before(config.train_from, layers))
    may_be_scheduled = config.recipe == "tuned" and start is None and table.size <= LARGEST_SMALL_INPUT
    if config.layer_schedule and not may_be_scheduled:
        raise PlainnetError(
            f"--layer-schedule is for the tuned recipe, from scratch, up to {LARGEST_SMALL_INPUT} px. Leave it out."
        )
    is_scheduled = may_be_scheduled and config.layer_schedule is not False
    recipe = scaled(recipe, _given(config, recipe), len(rows), table.size, is_scheduled)

    mirrors = config.symmetric or config.mirror
    if mirrors is None:  # asking for a paper's recipe is asking for its mirrors
        mirrors = photos or config.turns or (config.recipe == "paper" and not are_characters(dataset.classes))
    mirror = recipe.augmentation.mirror if mirrors else "never"
    may_be_symmetric = recipe.initialisation == "whitened" and can_be_symmetric(table)
    if config.symmetric and not may_be_symmetric:
        raise PlainnetError(
            "--symmetric is for a vgg*_cifar network under the tuned recipe, from scratch, at a multiple of 32 pixels, "
            "with batch norm, even widths and plain pools, and without LRN or hidden dense layers. Leave it out."
        )
    return replace(
        recipe,
        photos=photos,
        spans=spans_for(table, _length(recipe, len(rows))) if is_scheduled else {},
        augmentation=replace(replace(recipe.augmentation, **_given(config, recipe.augmentation)), mirror=mirror),
        symmetric=may_be_symmetric and mirror != "never" and config.symmetric is not False,
        balanced=TASKS[dataset.task].is_uneven(dataset, rows) if config.balance is None else config.balance,
    )


def _given(config: Config, part: Recipe | Augmentation) -> dict[str, Any]:
    return {name: value for name, value in config.given().items() if name in vars(part)}


def _preset(
    config: Config, table: Architecture, layers: list[Layer], start: Model | None, photos: bool, look_like_photos: bool
) -> Recipe:
    all_normalised = table.batch_norm and not table.dense and table.head == "dense"
    if config.head_only:
        return replace(HEAD_ONLY, frozen=_frozen_before(None, layers))
    if config.recipe == "paper":
        return ALEXNET_PAPER if table.family == "alexnet" else VGG_PAPER
    if config.recipe == "classic":
        return CLASSIC if all_normalised and start is None else replace(CLASSIC, learning_rate=0.01)
    if start is None and all_normalised:
        return TUNED_FOR_PHOTOS if photos else TUNED
    if start is None:
        return TUNED_UNNORMALISED_SMALL if table.size <= LARGEST_SMALL_INPUT else TUNED_UNNORMALISED
    if table.size <= LARGEST_SMALL_INPUT or len(_convs(layers)) != len(_convs(start.net.describe())):
        return TUNED_FROM_WEIGHTS
    pools = [index for index, layer in enumerate(layers) if layer.kind == "pool"]
    last_two_stages = _convs(layers[pools[-3] if len(pools) > 2 else 0 :]) or _convs(layers)[-1:]
    preset = (
        FINE_TUNING if table.head == "dense" else FINE_TUNING_POOLED if look_like_photos else FINE_TUNING_POOLED_WHOLE
    )
    return replace(preset, frozen=_frozen_before(last_two_stages[0], layers))


def _convs(layers: Sequence[Layer]) -> list[str]:
    return [layer.name for layer in layers if layer.kind == "conv"]


def _frozen_before(first_trained: str | None, layers: list[Layer]) -> tuple[str, ...]:
    """All before the convolution `first_trained`, and the hidden dense layers. With None, all but the head."""
    weighted = [layer for layer in layers[:-1] if layer.kind in ("conv", "batch_norm", "dense")]
    start = len(weighted)
    if first_trained is not None:
        check_choice("convolution", first_trained, _convs(layers))
        start = [layer.name for layer in weighted].index(first_trained)
    return tuple(layer.name for index, layer in enumerate(weighted) if index < start or layer.kind == "dense")


def for_this_fit(recipe: Recipe, config: Config, fit: str) -> Recipe:
    """Only crops are zoomed: outside photos, size itself may be the evidence. Only changed views are worth keeping."""
    changes = recipe.augmentation
    if config.scale is not None or fit != "crop":
        changes = replace(changes, zoom=1.0)
    is_plain = replace(changes, mirror="never") == Augmentation(shift=0, border=changes.border, mirror="never")
    views = min(recipe.kept_views, 1 + (changes.mirror != "never") if is_plain and fit != "crop" else recipe.epochs)
    return replace(recipe, augmentation=changes, kept_views=views)


def scaled(preset: Recipe, given: dict[str, Any], images: int, size: int, is_scheduled: bool = False) -> Recipe:
    """For this many images of this size. What is `given` stands."""
    defaults: dict[str, Any] = {}
    if preset.fewest_steps:
        defaults["batch_size"] = min(preset.batch_size, max(_SMALLEST_DEFAULT_BATCH, images // preset.fewest_steps))
    if preset.images_for_all_epochs:
        defaults["epochs"] = _shortened(preset.epochs, preset.images_for_all_epochs / images, _FEWEST_EPOCHS)
    if preset.epochs_for_few_images:
        defaults["epochs"] = _shortened(preset.epochs, images / _IMAGES_IN_A_LARGE_SET, preset.epochs_for_few_images)
    recipe = replace(preset, **defaults | given)

    rate = preset.learning_rate
    shift = preset.augmentation.shift
    cutout = preset.augmentation.cutout
    if preset.grows_with_length:
        doublings = math.log2(max(1, _length(recipe, images) / SHORT_RUN))
        rate /= 2 ** (doublings / 3)
        shift += min(2, round(0.75 * doublings))
        cutout = min(cutout, round(7 * doublings))
    if is_scheduled and preset.initialisation == "whitened":
        rate *= rate_gain(_length(recipe, images))
    if preset.fewest_steps:  # Muon's steps have a fixed length, however noisy the batch
        rate = round(rate * math.sqrt(min(recipe.batch_size, images) / preset.batch_size), 4)
    augmentation = replace(preset.augmentation, shift=shift * size // 32, cutout=cutout * size // 32)
    return replace(recipe, learning_rate=given.get("learning_rate", rate), augmentation=augmentation)


def _shortened(epochs: int, share: float, fewest: int) -> int:
    return max(fewest, round(epochs * min(1, share) ** (1 / 3)))


def _length(recipe: Recipe, images: int) -> float:
    """In epochs. Those of only a few steps count for less."""
    return recipe.epochs * min(1, count_batches(images, recipe.batch_size) / _STEPS_IN_A_FULL_EPOCH)

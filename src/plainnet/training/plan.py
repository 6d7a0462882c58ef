"""Turn what the user asked for into a run's settings, filling in each default from the data and the network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np
import torch

from plainnet import processes
from plainnet.data.dataset import Dataset
from plainnet.data.known import are_characters, are_wnids, mirroring_is_harmless
from plainnet.data.preprocessing import FITS, Preprocessing, choose_fit
from plainnet.engine import PRECISIONS
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.nets.architectures import LARGEST_SMALL_INPUT, WITH_PUBLIC_WEIGHTS, Architecture, find_architecture
from plainnet.nets.layers import unroll
from plainnet.nets.options import Options, vary
from plainnet.nets.summary import summarise
from plainnet.training.recipes import FINE_TUNING, HEAD_ONLY, RECIPE_NAMES, Recipe, adapt_recipe, choose_recipe
from plainnet.training.settings import Settings, check_seed
from plainnet.training.symmetry import can_be_symmetric
from plainnet.training.transfer import check_transfer, layers_to_freeze

_FEWEST_IMAGES_FOR_VGG16 = 10_000
_ACTIVATION_BYTES_PER_PASS, _SHARE_OF_A_CARD = 3 << 30, 0.6
_AUGMENTATIONS = ("shift", "cutout", "colour_noise", "colour_jitter")
_UNEVEN = 2  # the commonest class over the rarest


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `train`, checked as far as they can be without the data."""

    data: str
    arch: str | None
    options: Options
    weights: str | None
    head_only: bool
    train_from: str | None
    recipe: str
    epochs: int | None
    batch_size: int | None
    images_per_pass: int | None
    learning_rate: float | None
    mirror: bool | None
    symmetric: bool | None
    shift: int | None
    cutout: int | None
    colour_noise: float | None
    colour_jitter: float | None
    balance: bool | None
    fit: str | None
    scale: int | Sequence[int] | None
    validation: float | None
    train_images: int | None
    seed: int
    device: str
    precision: str
    threads: int

    def __post_init__(self) -> None:
        check_choice("recipe", self.recipe, RECIPE_NAMES)
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("fit", "crop" if self.fit is None else self.fit, FITS)
        check_seed(self.seed)
        if self.validation is not None and not 0 <= self.validation <= 0.5:
            raise PlainnetError(f"validation must be a share from 0 to 0.5, not {self.validation}.")
        if self.scale is not None and self.fit not in (None, "crop"):
            raise PlainnetError(f"--scale is for crops, so it does not go with --fit {self.fit}. Leave one out.")
        if self.symmetric and self.mirror is False:
            raise PlainnetError("A --symmetric network cannot tell mirror images apart. Leave out --no-mirror.")
        if self.head_only:
            unset = {"epochs": None, "batch_size": None, "learning_rate": None, "train_from": None, "recipe": "tuned"}
            unset |= dict.fromkeys(_AUGMENTATIONS)
            if given := next((name for name, value in unset.items() if getattr(self, name) != value), None):
                flag = given.replace("_", "-")
                raise PlainnetError(f"--head-only solves for the head in one pass. Leave out --{flag}.")
        if self.arch is not None:
            unroll(vary(self.arch, self.options), 1)  # refuses a network that cannot be built


def default_weights(request: Request, dataset: Dataset) -> str | None:
    """The public weights to start from, where the user named none."""
    if request.head_only or request.train_from:
        if request.arch not in (None, *WITH_PUBLIC_WEIGHTS):
            raise PlainnetError(f"{request.arch} has no public weights to keep frozen. Give some with --weights.")
        return request.arch or "vgg16"
    is_own_network = request.arch is not None or not request.options.given().keys() <= {"size", "dropout"}
    is_large = min(request.options.size or math.inf, _usual_side(dataset.sizes)) > LARGEST_SMALL_INPUT
    # The public weights have trained on ImageNet's photos, so no score on those would be honest.
    return "vgg16" if is_large and not is_own_network and not are_wnids(dataset.classes) else None


def plan_run(request: Request, dataset: Dataset, rows: np.ndarray, start: Model | None) -> Settings:
    """The settings for training on these `rows` of the data set. Their mean and deviation are left to be measured."""
    arch, options = _network(request, dataset.sizes[rows], start)
    architecture = vary(arch, options)
    preprocessing = _preprocessing(request, arch, architecture.size, dataset.sizes[rows], start)
    preprocessing = replace(preprocessing, levels=dataset.levels())
    if start is not None:
        preprocessing = replace(preprocessing, mean=start.preprocessing.mean, std=start.preprocessing.std)
    recipe = _recipe(request, architecture, dataset, rows, start)
    if request.scale is not None or preprocessing.fit != "crop":  # outside photos, size itself may be the evidence
        recipe = replace(recipe, augmentation=replace(recipe.augmentation, zoom=1.0))
    if request.shift is not None and preprocessing.fit == "crop":
        raise PlainnetError("--shift is for whole images, and these are cropped at random. Leave it out, or use --fit.")
    activation_bytes = summarise(architecture, len(dataset.classes)).activation_bytes
    return Settings(
        data=request.data,
        data_fingerprint=dataset.fingerprint(),
        architecture=arch,
        options=options,
        weights=request.weights,
        recipe_name=request.recipe,
        recipe=recipe,
        preprocessing=preprocessing,
        images_per_pass=_images_per_pass(request, activation_bytes),
        seed=request.seed,
        device=request.device,
        precision=request.precision,
        threads=request.threads,
        processes=processes.team().size,
        versions={package: version(package) for package in ("plainnet", "torch", "numba", "numpy")},
    )


def _images_per_pass(request: Request, activation_bytes: int) -> int:
    if request.images_per_pass is not None:
        return request.images_per_pass
    if request.device.startswith("cuda"):
        return math.ceil(
            _SHARE_OF_A_CARD * torch.cuda.get_device_properties(request.device).total_memory / activation_bytes
        )
    return math.ceil(_ACTIVATION_BYTES_PER_PASS / activation_bytes)


def _usual_side(sizes: np.ndarray) -> float:
    return float(np.median(sizes.max(1)))


def _network(request: Request, sizes: np.ndarray, start: Model | None) -> tuple[str, Options]:
    if start is not None:
        arch, options = request.arch or start.architecture, replace(start.options, **request.options.given())
        check_transfer(start, arch, vary(arch, options))
        return arch, options
    if request.arch is not None:
        return request.arch, request.options
    arch = "vgg16_cifar" if len(sizes) >= _FEWEST_IMAGES_FOR_VGG16 else "vgg11_cifar"
    would_lose_detail = _usual_side(sizes) > 1.25 * find_architecture(arch).size
    return arch, replace(
        request.options, size=request.options.size or (LARGEST_SMALL_INPUT if would_lose_detail else None)
    )


def _recipe(
    request: Request, architecture: Architecture, dataset: Dataset, rows: np.ndarray, start: Model | None
) -> Recipe:
    is_known_set, mirror = mirroring_is_harmless(dataset.classes), request.symmetric or request.mirror
    recipe = choose_recipe(request.recipe, architecture, start is not None, is_known_set)
    is_same_depth = start is not None and len(start.net.architecture.convs) == len(architecture.convs)
    if request.head_only:
        recipe = replace(HEAD_ONLY, frozen=layers_to_freeze(architecture, None))
    elif request.recipe == "tuned" and is_same_depth and architecture.size > LARGEST_SMALL_INPUT:
        last_two_stages = [conv.name for stage in architecture.stages[-2:] for conv in stage.convs]
        recipe = replace(FINE_TUNING, frozen=layers_to_freeze(architecture, last_two_stages[0]))
    if request.train_from is not None:
        recipe = replace(recipe, frozen=layers_to_freeze(architecture, request.train_from))
    if mirror is None:  # asking for a paper's recipe is asking for its mirrors
        as_in_the_paper = request.recipe == "paper" and not are_characters(dataset.classes)
        mirror = as_in_the_paper or is_known_set
    _, counts = np.unique(dataset.labels[rows], return_counts=True)
    balanced = bool(counts.max() >= _UNEVEN * counts.min()) if request.balance is None else request.balance
    overrides = request.epochs, request.batch_size, request.learning_rate
    recipe = adapt_recipe(recipe, len(rows), architecture.size, mirror, *overrides)
    given = {name: value for name in _AUGMENTATIONS if (value := getattr(request, name)) is not None}
    symmetric = _is_symmetric(request, recipe, architecture)
    return replace(recipe, balanced=balanced, symmetric=symmetric, augmentation=replace(recipe.augmentation, **given))


def _is_symmetric(request: Request, recipe: Recipe, architecture: Architecture) -> bool:
    is_possible = recipe.initialisation == "whitened" and can_be_symmetric(architecture)
    if request.symmetric and not is_possible:
        raise PlainnetError(
            "--symmetric is for a vgg*_cifar network under the tuned recipe, from scratch, at a multiple of 32 pixels, "
            "with batch norm and plain pools, and without LRN or hidden dense layers. Leave it out."
        )
    return is_possible and recipe.augmentation.mirror != "never" and request.symmetric is not False


def _preprocessing(request: Request, arch: str, size: int, sizes: np.ndarray, start: Model | None) -> Preprocessing:
    if request.scale is not None:
        scales = [request.scale] if isinstance(request.scale, int) else list(request.scale)
        if len(scales) not in (1, 2):
            raise PlainnetError(f"scale must be one short side, or the two ends of a range, not {request.scale}.")
        return Preprocessing(size=size, scales=(scales[0], scales[-1]))
    as_in_the_paper = request.recipe == "paper" and size > LARGEST_SMALL_INPUT
    may_crop = start is not None and start.preprocessing.fit == "crop"
    fit = request.fit or ("crop" if as_in_the_paper else choose_fit(sizes, may_crop))
    if fit != "crop":
        return Preprocessing(size=size, pad=fit == "pad")
    if start is not None and may_crop and start.preprocessing.size == size:
        return Preprocessing(size=size, scales=start.preprocessing.scales)
    scale = round(256 * size / max(224, find_architecture(arch).size))
    return Preprocessing(size=size, scales=(scale, scale))

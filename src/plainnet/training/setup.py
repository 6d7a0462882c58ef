"""From what the user asked for to a run that is ready to begin: its split, network, recipe and preprocessing."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import nn

from plainnet.cache import cache_folder
from plainnet.data.dataset import IN_MEMORY, UNSPLIT, Dataset
from plainnet.data.images import DECODING
from plainnet.data.known import RUN_MARKER, are_wnids
from plainnet.data.preprocessing import Preprocessing, choose_fit
from plainnet.data.splits import FOLDS, NEVER_HELD_OUT, fewer, has_held_out_split, make_folds, make_splits, seen_before
from plainnet.data.store import Decoder, keep
from plainnet.errors import PlainnetError, check_choice
from plainnet.files import scratch_folder, user_path
from plainnet.model import Model, load
from plainnet.model.description import Provenance
from plainnet.model.file import MODEL_FILE, first_mismatch
from plainnet.model.loading import ModelSource, as_model, load_public, own_model_file
from plainnet.nets.architectures import LARGEST_SMALL_INPUT, WITH_PUBLIC_WEIGHTS, find_architecture
from plainnet.nets.layers import Layer, pooled_stages, unroll
from plainnet.nets.network import Network
from plainnet.nets.options import vary
from plainnet.nets.summary import summarise
from plainnet.tasks import TASKS
from plainnet.terminal import silenced, warn
from plainnet.training.config import Config
from plainnet.training.recipes import Recipe, for_this_fit, recipe_for

_FEWEST_IMAGES_FOR_VGG16 = 10_000
_ACTIVATION_BYTES_PER_PASS = 3 << 30
_SHARE_OF_A_CARD = 0.6


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that decides a run's result, as settings.json holds it."""

    data: str
    """A known name, an absolute path, or IN_MEMORY."""
    data_fingerprint: str
    config: Config
    """With its network, device, threads and images per pass filled in."""
    recipe: Recipe
    preprocessing: Preprocessing
    versions: dict[str, str]
    scores_test: bool = True
    """False for the runs of a comparison, which are chosen among and so report on validation images."""

    def __post_init__(self) -> None:
        check_choice("task", self.config.task, TASKS)
        table = vary(str(self.config.arch), self.config)
        for name in self.recipe.spans:
            check_choice("convolution", name, [conv.name for conv in table.convs])
        self.recipe.augmentation.check(self.preprocessing.size)
        if not self.config.images_per_pass:
            raise PlainnetError("images_per_pass is missing")


@dataclass(frozen=True)
class Setup:
    settings: Settings
    dataset: Dataset
    splits: dict[str, np.ndarray]
    """The rows of the data set in each."""
    start: Model | None
    """The starting weights."""
    folds: np.ndarray | None = None
    """For cross-validation: the fold of each training image."""

    def layers(self) -> list[Layer]:
        return _layers(self.settings.config, len(self.dataset.classes), self.start)

    def load_images(self) -> dict[str, Sequence[np.ndarray]]:
        """The training images at the largest scale that is used, and the validation images as they are seen."""
        if not self.settings.recipe.descends:  # one pass decodes each as it goes
            return {}
        dataset = self.dataset
        source = "" if dataset.location == IN_MEMORY else dataset.location
        preprocessing = self.settings.preprocessing
        scale = self.settings.recipe.augmentation.stored_scale(preprocessing)
        method = ascii((self.settings.data, preprocessing.fit, preprocessing.levels, preprocessing.channels, DECODING))
        size = preprocessing.rescaled_bytes(dataset.sizes, scale)
        whole = Decoder(partial(preprocessing.rescale, scale=scale), f"{method} at {scale}", size, source)
        viewed = Decoder(preprocessing.view, f"{method}: {preprocessing.describe()}", 3 * preprocessing.size**2, source)
        rows = self.splits["train"]
        pool = np.union1d(rows, dataset.splits.get("train", dataset.splits.get(UNSPLIT, rows)))
        held = self.splits.get("validation", rows[:0])
        return {"train": keep(dataset, rows, pool, whole), "validation": keep(dataset, held, np.sort(held), viewed)}


def starting_point(config: Config) -> tuple[Model | None, Provenance | None]:
    """The weights and the split that `config` names. This and its network are checked before any image is read."""
    check_choice("task", config.task or "classes", TASKS)
    if config.arch is not None:
        unroll(vary(config.arch, config), 1)
    start = load_weights(config.weights)
    if config.split is None:
        return start, None
    with silenced(True):
        provenance = load(config.split).provenance if own_model_file(config.split) else None
    if provenance is None:
        raise PlainnetError(f"--split takes a run or a model that plainnet trained, and '{config.split}' is not one.")
    return start, provenance


def load_weights(name: ModelSource | None) -> Model | None:
    return None if name is None else load_public(str(name)) if name in WITH_PUBLIC_WEIGHTS else load(name)


def with_weights_on_file(options: dict[str, Any]) -> dict[str, Any]:
    """A model or a module is saved in the cache, where `resume` can find it again."""
    if not isinstance(weights := options.get("weights"), Model | nn.Module):
        return options
    model = as_model(weights)
    (folder := cache_folder() / "starts").mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as scratch:
        model.write(draft := scratch / MODEL_FILE)
        with draft.open("rb") as file:
            name = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        return options | {"weights": draft.replace(folder / f"{name}.safetensors")}


def lasting_name(weights: ModelSource | None) -> str | None:
    """One that `resume` can follow from any folder."""
    if weights is None:
        return None
    path = user_path(weights)
    return str(path.resolve()) if own_model_file(weights) or (path / RUN_MARKER).exists() else os.fspath(weights)


def set_up(config: Config, dataset: Dataset, start: Model | None, recorded: Provenance | None) -> Setup:
    """The mean and deviation of the training images are left to be measured."""
    config = replace(config, task=dataset.task)
    if start is None and (public := _default_weights(config, dataset)):
        start = load_public(public)
        config = replace(config, weights=public)
    if config.weights in WITH_PUBLIC_WEIGHTS and are_wnids(dataset.classes):
        warn("The public weights trained on ImageNet. Imagenette's validation photos are among those they saw.")
    config = _with_head(config, dataset, start)
    splits, folds = _split(config, dataset, start, recorded)
    sizes = dataset.sizes[splits["train"]]

    config = _with_network(config, sizes, start)
    table = vary(str(config.arch), config)
    layers = _layers(config, len(dataset.classes), start)
    preprocessing = replace(_preprocessing(config, table.size, sizes, start), levels=dataset.levels()).read_as(config)
    if start is not None:
        preprocessing = replace(preprocessing, mean=start.preprocessing.mean, std=start.preprocessing.std)
    recipe = recipe_for(config, table, layers, dataset, splits["train"], start)
    recipe = for_this_fit(recipe, config, preprocessing.fit)
    if config.shift is not None and preprocessing.fit == "crop":
        raise PlainnetError("--shift is for whole images, and these are cropped at random. Leave it out, or use --fit.")

    room: float = _ACTIVATION_BYTES_PER_PASS
    if config.device.startswith("cuda"):
        room = _SHARE_OF_A_CARD * torch.cuda.get_device_properties(config.device).total_memory
    images_per_pass = config.images_per_pass or math.ceil(room / summarise(layers, table.size).activation_bytes)
    settings = Settings(
        data=dataset.location,
        data_fingerprint=dataset.fingerprint(),
        config=replace(config, images_per_pass=images_per_pass),
        recipe=recipe,
        preprocessing=preprocessing,
        versions={package: version(package) for package in ("plainnet", "torch", "numba", "numpy")},
    )
    return Setup(settings, dataset, splits, start, folds)


def _with_head(config: Config, dataset: Dataset, start: Model | None) -> Config:
    """Weights that were trained on other photos, elsewhere, get the pooled head. By default only it is fitted."""
    if start is None:
        return config
    is_large = (config.size or start.preprocessing.size) > LARGEST_SMALL_INPUT
    is_as_it_was = config.arch in (None, start.architecture) and config.network_options().given().keys() <= {
        "size",
        "head",
    }
    suits = is_large and is_as_it_was and config.recipe == "tuned"
    if start.options.head == "pooled":
        if config.head == "dense":
            raise PlainnetError("These weights have the pooled head, and no dense layers. Leave out --head dense.")
    elif config.head is None and suits and start.provenance is None and not own_names(start, dataset.classes):
        config = replace(config, head="pooled")
    is_pooled = "pooled" in (config.head, start.options.head)
    return replace(config, head_only=True) if is_pooled and suits and not config.asks_for_descent() else config


def own_names(model: Model, classes: Sequence[str]) -> list[str] | None:
    """The model's classes or wnids, if they are these, so that its head can go on as it is."""
    if model.task.name != "classes" or (model.left_open() and model.classes != sorted(model.classes)):
        return None
    return next((names for names in (model.classes, model.wnids or []) if sorted(names) == sorted(classes)), None)


def _split(
    config: Config, dataset: Dataset, start: Model | None, recorded: Provenance | None
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The rows of each split, and any folds."""
    seed = config.seed_of_the_split()
    trained_on = start.trained_on() if start else None
    earlier_folds = recorded.out_of_fold if recorded else None
    is_open = all(each is None for each in (config.test, config.validation, config.train_images, recorded))
    count = config.folds or (FOLDS if config.head_only and is_open and not has_held_out_split(dataset) else 0)
    if count or earlier_folds:
        splits = make_splits(dataset, seed, 0, trained_on, test_share=0)
    else:
        validation = 0 if config.head_only and config.validation is None else config.validation  # ridge needs none
        splits = make_splits(dataset, seed, validation, trained_on, recorded.split if recorded else None, config.test)
    if config.train_images is not None:
        splits["train"] = fewer(dataset, splits["train"], config.train_images, seed)
    if earlier_folds is None:
        return splits, make_folds(dataset, splits["train"], count, seed, trained_on) if count else None
    folds = np.where(seen_before(dataset, trained_on), NEVER_HELD_OUT, earlier_folds.folds_in(dataset))[splits["train"]]
    if len(np.unique(folds)) < 2:
        raise PlainnetError("--split does not divide this data into folds. Give the data that it was made on.")
    folds[folds >= 0] = np.unique(folds[folds >= 0], return_inverse=True)[1]
    return splits, folds


def _usual_side(sizes: np.ndarray) -> float:
    return float(np.median(sizes.max(1)))


def _default_weights(config: Config, dataset: Dataset) -> str | None:
    if config.head_only or config.fine_tune or config.train_from:
        if config.arch not in (None, *WITH_PUBLIC_WEIGHTS):
            raise PlainnetError(f"{config.arch} has no public weights to keep frozen. Give some with --weights.")
        return config.arch or "vgg16"
    changes = config.network_options().given().keys() - {"size", "dropout", "head"}
    return "vgg16" if config.arch is None and not changes and dataset.suits_public_weights(config.size) else None


def _with_network(config: Config, sizes: np.ndarray, start: Model | None) -> Config:
    if start is not None:
        options = start.options.changed_by(config.network_options())
        config = replace(config, arch=config.arch or start.architecture, **options.given())
        if not start.is_edited():
            _check_weights_fit(start, _layers(config, len(start.classes), start), str(config.arch))
    elif config.arch is None:
        arch = "vgg16_cifar" if len(sizes) >= _FEWEST_IMAGES_FOR_VGG16 else "vgg11_cifar"
        would_lose_detail = _usual_side(sizes) > 1.25 * find_architecture(arch).size
        config = replace(config, arch=arch, size=config.size or (LARGEST_SMALL_INPUT if would_lose_detail else None))
    return config


def _check_weights_fit(start: Model, layers: list[Layer], arch: str) -> None:
    """Every layer that has weights must have a namesake of the same shape."""
    with torch.device("meta"):
        namesakes = Network(layers, arch, start.options).layers(nn.Module)
    for name, path, layer in start.net.named_layers():
        if pooled_stages(layers) and not path.startswith("features"):  # the pooled head replaces them
            break
        if problem := first_mismatch(layer.state_dict(), namesakes.get(name, nn.Identity()).state_dict()):
            problem = problem if name in namesakes else "it is missing"
            raise PlainnetError(f"The weights are for {start.architecture} and do not fit {arch} at {name}: {problem}.")


def _layers(config: Config, classes: int, start: Model | None) -> list[Layer]:
    if start is None:
        return unroll(vary(str(config.arch), config), classes)
    *layers, head = start.layers_with(str(config.arch), config.network_options(), classes)
    return [*layers, replace(head, arguments=head.arguments | {"bias": True})]


def _preprocessing(config: Config, size: int, sizes: np.ndarray, start: Model | None) -> Preprocessing:
    if config.scale is not None:
        scales = [config.scale] if isinstance(config.scale, int) else config.scale
        if len(scales) not in (1, 2):
            raise PlainnetError(f"scale must be one short side, or the two ends of a range, not {config.scale}.")
        return Preprocessing(size=size, scales=(scales[0], scales[-1]))
    as_in_the_paper = config.recipe == "paper" and size > LARGEST_SMALL_INPUT
    may_crop = start is not None and start.preprocessing.fit == "crop"
    fit = config.fit or (
        "crop" if as_in_the_paper else "stretch" if config.head == "pooled" else choose_fit(sizes, may_crop)
    )
    if fit != "crop":
        return Preprocessing(size=size, pad=fit == "pad")
    if start is not None and may_crop and start.preprocessing.size == size:
        return Preprocessing(size=size, scales=start.preprocessing.scales)
    scale = round(256 * size / max(224, find_architecture(str(config.arch)).size))
    return Preprocessing(size=size, scales=(scale, scale))

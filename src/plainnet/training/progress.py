"""What a run says: what it will do and for how long, each epoch's figures, and that it is not learning."""

import time
from typing import Any

import torch
from torch import nn

from plainnet.data.preprocessing import are_photos
from plainnet.engine import accelerate
from plainnet.nets.summary import summarise
from plainnet.options import Runtime
from plainnet.runtime import own_random_state
from plainnet.tasks import TASKS
from plainnet.terminal import abridged, duration, is_quiet, say, so_many, warn
from plainnet.training.layer_schedule import Span
from plainnet.training.run_folder import Epoch
from plainnet.training.setup import Settings, Setup

# In multiply-adds of the probe's convolution, fitted to runs on two cores.
_PER_MULTIPLY_ADD = 0.9
_PER_TRAINED_WEIGHT = 3000
_PER_FROZEN_WEIGHT = 800
_PER_SAVED_WEIGHT = 3000
_PER_PIXEL = 6000  # loading it, which is most of a narrow network's time
_IMAGES_TO_FINE_TUNE = 500
_IMAGES_FOR_EACH_OUTPUT = 100
_GOOD_ENOUGH = 0.95
_FIXED_SECONDS = 8  # building the network, saving it and drawing the report
_TAKEN_FOR_PHOTOS = "The classes are those of a public set, so --photos is on"
_NOT_TAKEN_FOR_PHOTOS = (
    "If these are ordinary photos, whose labels survive mirroring and changes of colour, add --photos"
)


def announce(setup: Setup) -> None:
    if is_quiet():  # the forecast runs a probe
        return
    dataset = setup.dataset
    config = setup.settings.config
    recipe = setup.settings.recipe
    skipped = f"; {len(dataset.skipped):,} skipped" if dataset.skipped else ""
    folds = "" if setup.folds is None else f", scored in {setup.folds.max() + 1} folds"
    say("Images: " + ", ".join(f"{len(rows):,} {name}" for name, rows in setup.splits.items()) + folds + skipped)
    if dataset.task == "regression":
        say(f"Regression of: {abridged(dataset.classes)}")
    else:
        sizes = [f"{name} ({size:,})" for name, size in dataset.counts().items()]
        say(f"{len(dataset.classes):,} {'classes' if dataset.targets is None else 'tags'}: {abridged(sizes)}")
    choice = f"Training {config.arch} from scratch"
    if config.weights is not None:
        head = f"the {config.head or 'dense'} head"
        what = f"Fine-tuning {config.arch}, under {head}," if recipe.descends else f"Fitting {head} of {config.arch}"
        choice = f"{what} from the weights {config.weights}"
    mirroring = "off" if recipe.augmentation.mirror == "never" else "built in" if recipe.symmetric else "on"
    method = (
        f"{config.recipe} recipe, {so_many(recipe.epochs, 'epoch')}, batch {recipe.batch_size}, mirroring {mirroring}"
    )
    balance = ", uneven classes balanced" if recipe.balanced else ""
    place = config.device + (f" in {config.processes} processes" if config.processes > 1 else "")
    say(f"{choice} on {place}: {method if recipe.descends else 'one pass'}{balance}")
    if recipe.spans:
        say(f"Layer schedule: {_describe_spans(recipe.spans)}. --no-layer-schedule trains all throughout")
    if recipe.descends and config.photos is None and config.recipe == "tuned":
        say(_TAKEN_FOR_PHOTOS if recipe.photos else _NOT_TAKEN_FOR_PHOTOS)
    say(f"Input: {setup.settings.preprocessing.describe()}")
    seconds = expected_seconds(setup)
    say(f"Expected time: about {duration(round(seconds, -1 if seconds < 600 else -2))}")


def _describe_spans(spans: dict[str, Span]) -> str:
    early = ", ".join(name for name, span in spans.items() if span.end < 1)
    late = ", ".join(name for name, span in spans.items() if span.start)
    return f"an early finish for {early}" + (f"; a late start for {late}" if late else "")


def expected_seconds(setup: Setup) -> float:
    """It is only ever printed, so its timing changes no result."""
    recipe = setup.settings.recipe
    counts = {name: len(rows) // setup.settings.config.processes for name, rows in setup.splits.items()}
    summary = summarise(setup.layers(), setup.settings.preprocessing.size)
    trained = [layer for layer in summary.layers if layer.parameters and layer.name not in recipe.frozen]
    backward = summary.layers[summary.layers.index(trained[0]) :]
    weights = sum(layer.parameters for layer in trained)
    passes = sum(layer.multiply_adds for layer in (*trained, *backward))
    if recipe.kept_views:
        frozen = summary.multiply_adds - (later := sum(layer.multiply_adds for layer in backward))
        passes = round((passes + later) * recipe.map_crop**2 + frozen * recipe.kept_views / recipe.epochs)
    else:
        passes += summary.multiply_adds
    for layer in (layer for layer in summary.layers if layer.name in recipe.spans):
        span = recipe.spans[layer.name]
        passes -= round(layer.multiply_adds * (3 * span.start + 2 * (1 - span.end)))
        weights -= round(layer.parameters * span.start)
    image = _PER_MULTIPLY_ADD * passes + _PER_PIXEL * summary.size**2
    step = _PER_TRAINED_WEIGHT * weights + _PER_FROZEN_WEIGHT * (summary.parameters - weights)
    descent = recipe.descends * counts["train"] * (image + step / recipe.batch_size)
    once = counts.get("test", 0) + sum(recipe.images_for_head(counts["train"], len(setup.dataset.classes)))
    once += 0 if recipe.descends else counts["train"]
    scoring = _PER_MULTIPLY_ADD * summary.multiply_adds * (once + (recipe.epochs + 1) * counts.get("validation", 0))
    work = recipe.epochs * (descent + _PER_SAVED_WEIGHT * summary.parameters) + scoring
    runs = 1 + (int(setup.folds.max()) if recipe.descends and setup.folds is not None else 0)  # each fold is smaller
    return _FIXED_SECONDS + runs * work / _multiply_adds_a_second(setup.settings.config)


def _multiply_adds_a_second(runtime: Runtime) -> float:
    with own_random_state("cpu"), torch.no_grad():
        convs = [nn.Conv2d(128, 128, 3, padding=1) for _ in range(3)]
        probe = accelerate(nn.Sequential(*convs, nn.MaxPool2d(2)).to(runtime.device), runtime.precision)
        images = 8 if runtime.device == "cpu" else 256
        maps = torch.ones(images, 32, 32, 128, device=runtime.device).permute(0, 3, 1, 2)
        seconds = []
        for _ in range(6):
            started = time.perf_counter()
            float(probe(maps)[0, 0, 0, 0])  # reading it waits for an accelerator
            seconds.append(time.perf_counter() - started)
    return sum(conv.weight.numel() for conv in convs) * images * 32 * 32 / min(seconds)


def say_epoch(row: Epoch, epochs: int, form: str) -> None:
    """`form` is the metric's format."""
    validation = "" if row.validation_metric is None else f"  validation {row.validation_metric:{form}}"
    left = f", {duration(row.seconds * (epochs - row.epoch))} left" if row.epoch < epochs else ""
    say(
        f"Epoch {row.epoch:{len(str(epochs))}}/{epochs}  loss {row.train_loss:.4f}  train {row.train_metric:{form}}"
        f"{validation}  {duration(row.seconds)}{left}"
    )


def warn_of_flat_loss(settings: Settings, loss: float, guessing: float) -> None:
    cure = "--batch-norm" if settings.config.recipe == "tuned" else "--recipe tuned"
    warn(
        f"The network is not learning: its loss is {loss:.3f}, and guessing scores {guessing:.3f}. "
        f"Try a --learning-rate below {settings.recipe.learning_rate:g} or {cure}, and check the labels."
    )


def advise_fine_tuning(setup: Setup, score: Any) -> None:
    """After one pass over enough of an instrument's images. Photos, which the weights know, gain little."""
    dataset = setup.dataset
    figure = getattr(score, TASKS[dataset.task].headline)
    is_enough = len(setup.splits["train"]) >= max(_IMAGES_TO_FINE_TUNE, _IMAGES_FOR_EACH_OUTPUT * len(dataset.classes))
    has_room = figure is not None and figure < _GOOD_ENOUGH
    if not setup.settings.recipe.descends and is_enough and has_room and not are_photos(dataset.sizes):
        say("With this many images of this kind, --fine-tune is likely to do better. It takes about ten times as long.")

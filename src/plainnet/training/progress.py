"""What a run says: what it will do and for how long, each epoch's figures, and that it is not learning."""

import time

import numpy as np
import torch
from torch import nn

from plainnet.engine import accelerate
from plainnet.nets.summary import summarise
from plainnet.options import Runtime
from plainnet.runtime import own_random_state
from plainnet.terminal import abridged, duration, is_quiet, say, so_many, warn
from plainnet.training.run_folder import Epoch
from plainnet.training.setup import Settings, Setup

# In multiply-adds of the probe's convolution, fitted to runs on two cores.
_PER_MULTIPLY_ADD = 0.9
_PER_TRAINED_WEIGHT = 3000
_PER_FROZEN_WEIGHT = 800
_PER_SAVED_WEIGHT = 3000
_PER_PIXEL = 6000  # loading it, which is most of a narrow network's time
_FIXED_SECONDS = 8  # building the network, saving it and drawing the report


def announce(setup: Setup) -> None:
    if is_quiet():  # the forecast runs a probe
        return
    dataset = setup.dataset
    config = setup.settings.config
    recipe = setup.settings.recipe
    skipped = f"; {len(dataset.skipped):,} skipped" if dataset.skipped else ""
    say("Images: " + ", ".join(f"{len(rows):,} {name}" for name, rows in setup.splits.items()) + skipped)
    sizes = zip(dataset.classes, np.bincount(dataset.labels, minlength=len(dataset.classes)), strict=True)
    say(f"{len(dataset.classes):,} classes: " + abridged([f"{name} ({size:,})" for name, size in sizes]))
    choice = f"Training {config.arch} from scratch"
    if config.weights is not None:
        choice = (
            f"Fine-tuning {'' if recipe.descends else 'the head of '}{config.arch} from the weights {config.weights}"
        )
    mirroring = "off" if recipe.augmentation.mirror == "never" else "built in" if recipe.symmetric else "on"
    method = (
        f"{config.recipe} recipe, {so_many(recipe.epochs, 'epoch')}, batch {recipe.batch_size}, mirroring {mirroring}"
    )
    balance = ", uneven classes balanced" if recipe.balanced else ""
    place = config.device + (f" in {config.processes} processes" if config.processes > 1 else "")
    say(f"{choice} on {place}: {method if recipe.descends else 'cached features'}{balance}")
    say(f"Input: {setup.settings.preprocessing.describe()}")
    seconds = expected_seconds(setup)
    say(f"Expected time: about {duration(round(seconds, -1 if seconds < 600 else -2))}")


def expected_seconds(setup: Setup) -> float:
    """It is only ever printed, so its timing changes no result."""
    recipe = setup.settings.recipe
    counts = {name: len(rows) // setup.settings.config.processes for name, rows in setup.splits.items()}
    summary = summarise(setup.layers(), setup.settings.preprocessing.size)
    trained = [layer for layer in summary.layers if layer.parameters and layer.name not in recipe.frozen]
    backward = summary.layers[summary.layers.index(trained[0]) :]
    weights = sum(layer.parameters for layer in trained)
    passes = summary.multiply_adds + sum(layer.multiply_adds for layer in (*trained, *backward))
    image = _PER_MULTIPLY_ADD * passes + _PER_PIXEL * summary.size**2
    step = _PER_TRAINED_WEIGHT * weights + _PER_FROZEN_WEIGHT * (summary.parameters - weights)
    descent = recipe.descends * counts["train"] * (image + step / recipe.batch_size)
    once = counts.get("test", 0) + sum(recipe.images_for_head(counts["train"], len(setup.dataset.classes)))
    scoring = _PER_MULTIPLY_ADD * summary.multiply_adds * (once + (recipe.epochs + 1) * counts.get("validation", 0))
    work = recipe.epochs * (descent + _PER_SAVED_WEIGHT * summary.parameters) + scoring
    return _FIXED_SECONDS + work / _multiply_adds_a_second(setup.settings.config)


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

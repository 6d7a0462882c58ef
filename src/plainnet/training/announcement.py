"""Say what a run has found and what it will do, before any of the slow work."""

import numpy as np

from plainnet import processes
from plainnet.data.dataset import Dataset
from plainnet.terminal import abridged, duration, is_quiet, say, so_many
from plainnet.training.forecast import expected_seconds
from plainnet.training.settings import Settings


def announce(settings: Settings, dataset: Dataset, splits: dict[str, np.ndarray]) -> None:
    if is_quiet():  # the forecast runs a probe
        return
    recipe, counts = settings.recipe, {name: len(rows) for name, rows in splits.items()}
    skipped = f"; {len(dataset.skipped):,} skipped" if dataset.skipped else ""
    groups = "" if dataset.groups is None else f", in {len(set(dataset.groups)):,} groups"
    say("Images: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()) + groups + skipped)
    sizes = zip(dataset.classes, np.bincount(dataset.labels, minlength=len(dataset.classes)), strict=True)
    say(f"{len(dataset.classes):,} classes: " + abridged([f"{name} ({size:,})" for name, size in sizes]))
    if settings.weights is None:
        choice = f"Training {settings.architecture} from scratch"
    else:
        part = "the head of " if recipe.optimiser == "none" else ""
        choice = f"Fine-tuning {part}{settings.architecture} from the weights {settings.weights}"
    mirroring = "off" if recipe.augmentation.mirror == "never" else "built in" if recipe.symmetric else "on"
    length = so_many(recipe.epochs, "epoch")
    method = f"{settings.recipe_name} recipe, {length}, batch {recipe.batch_size}, mirroring {mirroring}"
    balance = ", uneven classes balanced" if recipe.balanced else ""
    team = processes.team().size
    place = settings.device + (f" in {team} processes" if team > 1 else "")
    say(f"{choice} on {place}: {'cached features' if recipe.optimiser == 'none' else method}{balance}")
    say(f"Input: {settings.preprocessing.describe()}")
    seconds = expected_seconds(settings, len(dataset.classes), {name: count // team for name, count in counts.items()})
    say(f"Expected time: about {duration(round(seconds, -1 if seconds < 600 else -2))}")

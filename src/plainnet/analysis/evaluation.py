"""Score a model, or an ensemble, on the right part of a data set."""

import math
import os
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from plainnet.analysis.protocols import PROTOCOLS, choose_scales, probabilities
from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Dataset
from plainnet.data.sources import DataSource, read_dataset
from plainnet.data.splits import has_held_out_split
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model, load
from plainnet.model.loading import ModelSource
from plainnet.model.model import training_digests
from plainnet.model.provenance import unpack_digests
from plainnet.terminal import abridged, progress, say, silenced, warn

_FEWEST_IMAGES_TO_JUDGE_CHANCE = 20


class Score(TypedDict):
    split: str
    images: int
    top1: float
    top5: float


def evaluate(
    model: Model | ModelSource | Sequence[Model | ModelSource],
    data: DataSource,
    *,
    split: str | None = None,
    protocol: str = "center",
    scales: Sequence[int] | str | None = None,
    device: str = "auto",
    precision: str = "exact",
    threads: int | None = None,
    quiet: bool = False,
) -> Score:
    """Top-1 and top-5 accuracy on the test split, else the validation split, else all that the model has not seen.

    Several models make an ensemble, which averages their probabilities. Those given by path are loaded on `device`.
    """
    check_choice("protocol", protocol, PROTOCOLS)
    with silenced(quiet):
        given = [model] if isinstance(model, Model | str | os.PathLike) else model
        models = [each if isinstance(each, Model) else load(each, device) for each in given]
        if not models:
            raise PlainnetError("Give at least one model to evaluate.")
        dataset = read_dataset(data)
        name, rows = _choose_rows(models, dataset, split)
        return score(models, dataset, name, rows, protocol, scales, precision, threads)


def score(
    models: Sequence[Model],
    dataset: Dataset,
    split: str,
    rows: np.ndarray,
    protocol: str = "center",
    scales: Sequence[int] | str | None = None,
    precision: str = "exact",
    threads: int | None = None,
) -> Score:
    first, images = models[0], dataset.select(rows)
    labels = _indices(first, [dataset.classes[label] for label in dataset.labels[rows]], "The data")
    if any(len(model.classes) != len(first.classes) for model in models):
        raise PlainnetError("The models of an ensemble must have the same classes.")
    plans = [(m, _indices(first, m.classes, "Another model"), choose_scales(m, protocol, scales)) for m in models]
    total = torch.zeros(len(rows), len(first.classes))
    with progress("Scoring", len(models) * len(rows)) as advance:
        for model, order, model_scales in plans:
            total.index_add_(
                1, order, probabilities(model, images, protocol, model_scales, precision, threads, advance)
            )
    # Of tied classes the first wins, as in predict.
    truth = total.gather(1, labels[:, None])
    ranks = ((total > truth) | ((total == truth) & (torch.arange(total.shape[1]) < labels[:, None]))).sum(1)
    top1, top5 = (int((ranks < k).sum()) / len(rows) for k in (1, 5))
    _warn_at_chance(top1, len(rows), len(first.classes))
    return Score(split=split, images=len(rows), top1=top1, top5=top5)


def _warn_at_chance(top1: float, images: int, classes: int) -> None:
    chance = 1 / classes
    margin = 2 * math.sqrt(chance * (1 - chance) / images) + 1 / images
    if images >= _FEWEST_IMAGES_TO_JUDGE_CHANCE and top1 <= chance + margin:
        warn(
            f"A top-1 of {top1:.1%} is no better than chance ({chance:.1%}). Either the model has not learnt, "
            "or its classes are in another order than assumed, or its preprocessing is wrong."
        )


def _splits_as_trained(models: Sequence[Model], dataset: Dataset) -> dict[str, np.ndarray]:
    """The data's own splits, with those that training carved out of them. Held out means unseen by every model."""
    splits = dict(dataset.splits)
    pool = splits.get("train", splits.get(UNSPLIT))
    records = [model.provenance for model in models if model.provenance is not None]
    if not records or pool is None or "validation" in splits:
        return splits
    validated = np.isin(dataset.digests[pool], np.concatenate([unpack_digests(r.validation_images) for r in records]))
    trained = np.isin(dataset.digests[pool], np.concatenate([training_digests(model) for model in models]))
    if "test" in splits or (validated.any() and not trained.any()):  # the run had a held-out split of its own
        validated &= len({record.validation_images for record in records}) == 1
        splits.pop(UNSPLIT, None)
        splits |= {"train": pool[~validated], "validation": pool[validated]}
    elif trained.any():
        splits = {"train": pool[trained], "validation": pool[validated & ~trained], "test": pool[~trained & ~validated]}
    return {name: rows for name, rows in splits.items() if rows.size}


def _choose_rows(models: Sequence[Model], dataset: Dataset, split: str | None) -> tuple[str, np.ndarray]:
    splits = _splits_as_trained(models, dataset)
    if split is None:
        split = next((name for name in ("test", "validation") if name in splits), UNSPLIT)
        if not has_held_out_split(dataset) and split != UNSPLIT:
            say(f"The model was trained on this data, so only the {len(splits[split]):,} images held out are scored.")
        elif split == UNSPLIT and "train" in splits:
            raise PlainnetError("These are all training images. To score them anyway, use --split train.")
    splits[UNSPLIT] = np.arange(len(dataset.images))
    name = SPLIT_SPELLINGS.get(split.lower(), split)
    if name not in splits:
        raise PlainnetError(f"The data has no split {split!r}. Choose from: {', '.join(splits)}.")
    return name, splits[name]


def _indices(model: Model, names: Sequence[str], owner: str) -> Tensor:
    """Classes are matched by name or wnid, never by position: other lists may be in another order or lack some."""
    spellings = ([name.replace(" ", "_") for name in model.classes], model.wnids or (), model.classes)
    index = {name: label for spelling in spellings for label, name in enumerate(spelling)}
    if (unknown := next((name for name in names if name not in index), None)) is not None:
        known = abridged(model.classes) + (f" (or by wnid, such as {model.wnids[0]})" if model.wnids else "")
        raise PlainnetError(f"{owner} has the class {unknown!r}, which the model does not. Its classes are: {known}.")
    return torch.tensor([index[name] for name in names])

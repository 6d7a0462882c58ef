"""Score a model on the right part of a data set."""

import os
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Dataset
from plainnet.data.images import ImageSource
from plainnet.data.sources import DataSource, read_dataset
from plainnet.data.splits import has_held_out_split
from plainnet.errors import PlainnetError
from plainnet.model import Model, load
from plainnet.model.provenance import unpack_digests
from plainnet.terminal import progress, say, silenced


class Score(TypedDict):
    split: str
    images: int
    top1: float
    top5: float


def evaluate(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    device: str = "auto",
    precision: str = "exact",
    threads: int | None = None,
    quiet: bool = False,
) -> Score:
    """Top-1 and top-5 accuracy on the test split, else the validation split, else all that the model has not seen.

    `device` is where a model given by its path is loaded.
    """
    with silenced(quiet):
        model = model if isinstance(model, Model) else load(model, device)
        dataset = read_dataset(data)
        name, rows = _choose_rows(model, dataset, split)
        return score(model, name, dataset.select(rows), _model_labels(model, dataset, rows), precision, threads)


def score(
    model: Model,
    split: str,
    images: Sequence[ImageSource],
    labels: Tensor,
    precision: str = "exact",
    threads: int | None = None,
) -> Score:
    ranks = []
    with progress("Scoring", len(images)) as advance:
        for logits in model.logits(images, precision, threads):
            ranks.append(logits.argsort(dim=1, descending=True, stable=True)[:, :5].clone())
            advance(len(logits))
    hits = torch.cat(ranks) == labels[:, None]
    top1, top5 = (int(hits[:, :k].sum()) / len(labels) for k in (1, 5))
    return Score(split=split, images=len(labels), top1=top1, top5=top5)


def _splits_as_trained(model: Model, dataset: Dataset) -> dict[str, np.ndarray]:
    """The data's own splits, with those that the model's training carved out of them."""
    splits = dict(dataset.splits)
    pool = splits.get("train", splits.get(UNSPLIT))
    if model.provenance is None or pool is None or "validation" in splits:
        return splits
    validated = np.isin(dataset.digests[pool], unpack_digests(model.provenance.validation_images))
    trained = np.isin(dataset.digests[pool], unpack_digests(model.provenance.training_images))
    if "test" in splits:
        splits |= {"train": pool[~validated], "validation": pool[validated]}
    elif trained.any():
        splits = {"train": pool[trained], "validation": pool[validated], "test": pool[~trained & ~validated]}
    return {name: rows for name, rows in splits.items() if rows.size}


def _choose_rows(model: Model, dataset: Dataset, split: str | None) -> tuple[str, np.ndarray]:
    splits = _splits_as_trained(model, dataset)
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


def _model_labels(model: Model, dataset: Dataset, rows: np.ndarray) -> Tensor:
    """Classes are matched by name, since the data may order them otherwise or lack some."""
    index = {name: label for label, name in enumerate(model.classes)}
    names = [dataset.classes[label] for label in dataset.labels[rows]]
    if unknown := next((name for name in names if name not in index), None):
        known = ", ".join(model.classes[:10]) + (", ..." if len(model.classes) > 10 else "")
        raise PlainnetError(f"The data has the class {unknown!r}, which the model does not. Its classes are: {known}.")
    return torch.tensor([index[name] for name in names])

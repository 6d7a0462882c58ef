"""Score a model, or an ensemble, on the right part of a data set."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import torch

from plainnet import processes
from plainnet.analysis.metrics import Outcomes, Score
from plainnet.analysis.protocols import PROTOCOLS, choose_scales, probabilities
from plainnet.analysis.report import table_beside, write_report
from plainnet.arguments import type_checked
from plainnet.data.dataset import CHANGED, SPLIT_SPELLINGS, UNSPLIT, Dataset, Skipped
from plainnet.data.sources import DataSource, locate, read_located
from plainnet.data.splits import HELD_OUT, has_held_out_split, unseen
from plainnet.data.survey import warn_of
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.model.loading import ModelSource, as_model
from plainnet.model.model import training_digests
from plainnet.model.provenance import unpack_digests
from plainnet.model.stream import with_levels
from plainnet.outputs import check_replaceable, output_path
from plainnet.runtime import choose_threads
from plainnet.terminal import progress, say, silenced, warn

_FEWEST_IMAGES_TO_JUDGE_CHANCE = 20


@type_checked()
def evaluate(
    model: Model | ModelSource | Sequence[Model | ModelSource],
    data: DataSource,
    *,
    split: str | None = None,
    protocol: str = "center",
    scales: Sequence[int] | str | None = None,
    report: str | os.PathLike[str] | None = None,
    device: str = "auto",
    precision: str = "exact",
    threads: int | None = None,
    quiet: bool = False,
) -> Score:
    """Accuracy on the test split, else the validation split, else all that the model has not seen.

    Several models make an ensemble, which averages their probabilities. Those given by path are loaded on `device`.
    `report` names an HTML file to write.
    """
    check_choice("protocol", protocol, PROTOCOLS)
    page = None if report is None else processes.first_only(output_path)(report, ".html", "--report")
    if page is not None:
        processes.first_only(check_replaceable)(table_beside(page), ".csv")
    with silenced(quiet):
        given = [model] if isinstance(model, Model | str | os.PathLike) else model
        models, location = [as_model(each, device) for each in given], locate(data)
        if not models:
            raise PlainnetError("Give at least one model to evaluate.")
        dataset = read_located(location, choose_threads(threads))
        levels = dataset.levels()
        models = [replace(each, preprocessing=with_levels(each.preprocessing, levels)) for each in models]
        seen = dataset.among(np.concatenate([training_digests(each) for each in models]))
        splits = _splits_as_trained(models, dataset, seen)
        name, rows = _choose_rows(dataset, splits, seen, split)
        outcomes = score(models, dataset, name, rows, protocol, scales, precision, threads)
        if page is not None:
            first = models[0]
            settings = {
                "data": location,
                "architecture": [each.architecture for each in models],
                "options": first.options.given(),
                "preprocessing": asdict(first.preprocessing),
                "protocol": protocol,
                "scales": choose_scales(first, protocol, scales),
                "precision": precision,
            }
            processes.first_only(write_report)(page, first, outcomes, splits, settings, threads=threads)
            say(f"Wrote {page} and {table_beside(page)}")
        return outcomes.score()


def score(
    models: Sequence[Model],
    dataset: Dataset,
    split: str,
    rows: np.ndarray,
    protocol: str = "center",
    scales: Sequence[int] | str | None = None,
    precision: str = "exact",
    threads: int | None = None,
) -> Outcomes:
    first, part = models[0], processes.share(len(rows))
    images = dataset.select(rows[part])
    labels = first.indices([dataset.classes[label] for label in dataset.labels[rows]], "The data")
    if any(len(model.classes) != len(first.classes) for model in models):
        raise PlainnetError("The models of an ensemble must have the same classes.")
    orders = [first.indices(m.wnids if m.wnids and first.wnids else m.classes, "Another model") for m in models]
    sides = [choose_scales(model, protocol, scales) for model in models]
    total = torch.zeros(len(rows), len(first.classes))
    with progress("Scoring", len(models) * len(images)) as advance:
        for model, order, model_scales in zip(models, orders, sides, strict=True):
            own = probabilities(model, images, protocol, model_scales, precision, threads, advance)
            total[part].index_add_(1, torch.tensor(order), own, alpha=1 / len(models))
    is_scored = (processes.total(total).sum(1) > 1 - 0.5 / len(models)).numpy()  # by every model
    if not is_scored.any():
        raise PlainnetError(f"All of the {split} images, such as {dataset.names[rows[0]]}, have changed or gone.")
    warn_of(lost := [Skipped(dataset.names[row], CHANGED) for row in rows[~is_scored]])
    outcomes = Outcomes(
        dataset=replace(dataset, skipped=dataset.skipped + lost) if lost else dataset,
        split=split,
        rows=rows[is_scored],
        classes=first.classes,
        labels=np.array(labels)[is_scored],
        probabilities=total.numpy()[is_scored] if lost else total.numpy(),
    )
    _warn_at_chance(float(outcomes.correct.mean()), len(outcomes.rows), len(first.classes))
    return outcomes


def _warn_at_chance(top1: float, images: int, classes: int) -> None:
    chance = 1 / classes
    margin = 2 * math.sqrt(chance * (1 - chance) / images) + 1 / images
    if images >= _FEWEST_IMAGES_TO_JUDGE_CHANCE and top1 <= chance + margin:
        warn(
            f"A top-1 of {top1:.1%} is no better than chance ({chance:.1%}). Either the model has not learnt, "
            "or its classes are in another order than assumed, or its preprocessing is wrong."
        )


def _splits_as_trained(models: Sequence[Model], dataset: Dataset, seen: np.ndarray) -> dict[str, np.ndarray]:
    """The data's own splits, with those that training carved out of them. Held out means unseen by every model."""
    splits = dict(dataset.splits)
    pool = splits.get("train", splits.get(UNSPLIT))
    records = [model.provenance for model in models if model.provenance is not None]
    if not records or pool is None or "validation" in splits:
        return splits
    trained = dataset.related(seen)[pool]
    validated = dataset.among(np.concatenate([unpack_digests(r.validation_images) for r in records]))[pool] & ~trained
    all_remember = all(record.training_images for record in records)
    if "test" in splits or (validated.any() and not all_remember):
        validated &= all_remember or len({record.validation_images for record in records}) == 1
        splits.pop(UNSPLIT, None)
        splits |= {"train": pool[~validated], "validation": pool[validated]}
    elif trained.any():
        splits = {"train": pool[trained], "validation": pool[validated], "test": pool[~trained & ~validated]}
    return {name: rows for name, rows in splits.items() if rows.size}


def _choose_rows(
    dataset: Dataset, splits: dict[str, np.ndarray], seen: np.ndarray, split: str | None
) -> tuple[str, np.ndarray]:
    if split is None:
        split = next((name for name in HELD_OUT if name in splits), UNSPLIT)
        if not has_held_out_split(dataset) and split != UNSPLIT:
            say(f"The model was trained on this data, so only the {len(splits[split]):,} images held out are scored.")
        elif split == UNSPLIT and "train" in splits:
            raise PlainnetError("These are all training images. To score them anyway, use --split train.")
    choices, name = splits | {UNSPLIT: np.arange(len(dataset.images))}, SPLIT_SPELLINGS.get(split.lower(), split)
    if name not in choices:
        raise PlainnetError(f"The data has no split {split!r}. Choose from: {', '.join(choices)}.")
    return name, unseen(choices[name], seen, name) if name in HELD_OUT else choices[name]

"""Score a model, or an ensemble, on the right part of a data set."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from plainnet import processes
from plainnet.analysis.protocols import PROTOCOLS, choose_scales
from plainnet.analysis.report import table_beside, write_report
from plainnet.analysis.scoring import paired_test, run_models, score
from plainnet.arguments import type_checked
from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Dataset
from plainnet.data.findings import tell
from plainnet.data.reading import Reading
from plainnet.data.sources import DataSource, checked, locate
from plainnet.data.splits import CROSS_VALIDATION, HELD_OUT, NEVER_HELD_OUT, has_held_out_split, seen_before, unseen
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.model.infer import with_levels
from plainnet.model.loading import AnyModel, as_model
from plainnet.options import Runtime
from plainnet.outputs import check_replaceable, output_path
from plainnet.runtime import computing
from plainnet.terminal import say, silenced

_SHARE_OF_ITS_OWN_TEST_SET = 0.25  # data with less of a model's test images is other data, which only overlaps


@Reading.as_keywords
@type_checked()
def evaluate(
    model: AnyModel | Sequence[AnyModel],
    data: DataSource,
    *,
    split: str | None = None,
    protocol: str = "center",
    scales: Sequence[int] | str | None = None,
    against: AnyModel | None = None,
    sensitivity: float | None = None,
    report: str | os.PathLike[str] | None = None,
    device: str = "auto",
    precision: str = "exact",
    threads: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """The score on the test split, else the validation split, else out of fold, else on all that is new to it.

    Several models make an ensemble, which averages their probabilities. Those given by path are loaded on `device`.
    `against` is another model, for a paired test on the same images. `report` names an HTML file to write.
    """
    if sensitivity is not None and not 0 < sensitivity <= 1:
        raise PlainnetError(f"sensitivity must be a share from 0 to 1, not {sensitivity}.")
    check_choice("protocol", protocol, PROTOCOLS)
    page = None if report is None else processes.rank_zero_only(output_path)(report, ".html", "--report")
    if page is not None:
        processes.rank_zero_only(check_replaceable)(table_beside(page), ".csv")
    with silenced(quiet), computing(runtime := Runtime(precision=precision, threads=threads)):
        given = [model] if isinstance(model, Model | nn.Module | str | os.PathLike) else model
        models = [as_model(each, device) for each in given]
        if not models:
            raise PlainnetError("Give at least one model to evaluate.")
        members = len(models)
        models += [] if against is None else [as_model(against, device)]
        located = locate(data)
        listing, reading = models[0].read_listing(located, Reading.from_keywords(options).reading())
        tell(dataset := checked(listing, located, reading))
        if dataset.task != models[0].task.name:
            raise PlainnetError(
                f"The labels are for {dataset.task}, and the model is for {models[0].task.name}. Check --task."
            )
        models = [
            with_levels(replace(m, preprocessing=m.preprocessing.read_as(reading)), dataset.levels()) for m in models
        ]
        seen = seen_before(dataset, np.concatenate([each.trained_on() for each in models]))
        splits = _splits_as_trained(models, dataset, seen)
        folds, is_own_data = _folds_as_trained(models, dataset)
        if (folds != NEVER_HELD_OUT).any() and (is_own_data or seen.all()):
            splits = _with_folds(dataset, splits, folds, seen)
        name, rows = _choose_rows(dataset, splits, seen, split)
        if name == CROSS_VALIDATION and (protocol, scales) != ("center", None):
            raise PlainnetError("Out-of-fold scores were made in training, so --protocol and --scales need other data.")
        outputs = run_models(models, dataset, name, rows, runtime, protocol, scales)
        outputs[:, np.isnan(outputs).any((0, 2))] = np.nan  # an image that one model lost, all have
        own_folds = folds[rows] if name == CROSS_VALIDATION else None
        outcomes = score(models[0], dataset, name, rows, outputs[:members].mean(0), sensitivity, own_folds)
        result = {name: figure for name, figure in asdict(outcomes.score).items() if name != "temperature"}
        if against is not None:
            result["against"] = paired_test(models[0].task, outcomes, outputs[-1][np.isin(rows, outcomes.rows)])
        if page is not None:
            first = models[0]
            settings = {
                "data": dataset.location,
                "architecture": [each.architecture for each in models[:members]],
                "options": first.options.given(),
                "preprocessing": asdict(first.preprocessing),
                "protocol": protocol,
                "scales": choose_scales(first, protocol, scales),
                "precision": precision,
                "sensitivity": sensitivity,
                "against": result.get("against"),
            }
            processes.rank_zero_only(write_report)(page, first, outcomes, splits, settings, runtime)
            say(f"Wrote {page} and {table_beside(page)}")
        return result


def _folds_as_trained(models: Sequence[Model], dataset: Dataset) -> tuple[np.ndarray, bool]:
    """The fold of each image for which every model has an honest output, and whether this is those folds' data."""
    folds = np.full(len(dataset.images), NEVER_HELD_OUT)
    is_barred = np.zeros(len(folds), bool)
    is_own_data = False
    for model in reversed(models):
        is_held = np.zeros(len(folds), bool)
        if record := model.out_of_fold():
            is_held = record.places(dataset) >= 0
            folds[is_held] = record.folds_in(dataset)[is_held]
            is_own_data |= record.share_found(dataset) >= _SHARE_OF_ITS_OWN_TEST_SET
        elif model.provenance is not None:  # these steered its run
            is_barred |= model.provenance.split.find(dataset, "validation")
        is_barred |= seen_before(dataset, model.trained_on()) & ~is_held
    return np.where(is_barred, NEVER_HELD_OUT, folds), is_own_data


def _with_folds(
    dataset: Dataset, splits: dict[str, np.ndarray], folds: np.ndarray, seen: np.ndarray
) -> dict[str, np.ndarray]:
    if not has_held_out_split(dataset):
        splits = {"train": np.flatnonzero(seen), "unused": np.flatnonzero(~seen & (folds == NEVER_HELD_OUT))}
    splits = splits | {CROSS_VALIDATION: np.flatnonzero(folds != NEVER_HELD_OUT)}
    return {name: rows for name, rows in splits.items() if rows.size}


def _splits_as_trained(models: Sequence[Model], dataset: Dataset, seen: np.ndarray) -> dict[str, np.ndarray]:
    """The data's own splits, with those that training carved out of them. Held out means unseen by every model."""
    splits = dict(dataset.splits)
    pool = splits.get("train", splits.get(UNSPLIT))
    records = [model.provenance.split for model in models if model.provenance is not None]
    if not records or pool is None or "validation" in splits:
        return splits
    trained = seen[pool]
    validated = np.any([record.find(dataset, "validation") for record in records], 0)[pool] & ~trained
    if "test" in splits:
        splits.pop(UNSPLIT, None)
        splits |= {"train": pool[~validated], "validation": pool[validated]}
    elif trained.any():
        others = tested = ~trained & ~validated
        for record in records:
            if record.share_found(dataset, "test") >= _SHARE_OF_ITS_OWN_TEST_SET:
                tested = tested & record.find(dataset, "test")[pool]
        splits = {
            "train": pool[trained],
            "validation": pool[validated],
            "test": pool[tested],
            "unused": pool[others & ~tested],
        }
    return {name: rows for name, rows in splits.items() if rows.size}


def _choose_rows(
    dataset: Dataset, splits: dict[str, np.ndarray], seen: np.ndarray, split: str | None
) -> tuple[str, np.ndarray]:
    if split is None:
        split = next((name for name in (*HELD_OUT, CROSS_VALIDATION) if name in splits), UNSPLIT)
        if not has_held_out_split(dataset) and split != UNSPLIT:
            how = "as its folds predicted them" if split == CROSS_VALIDATION else "that were held out"
            say(f"The model was trained on this data, so it is scored on {len(splits[split]):,} images {how}.")
            if "unused" in splits:
                say(f"Another {len(splits['unused']):,} had no part in its run. To score those, use --split unused.")
        elif split == UNSPLIT and "train" in splits:
            raise PlainnetError(
                "These are all training images, or their copies or groups. To score them anyway, use --split train. "
                "If the groups only share their names, use --group none."
            )
    choices = splits | {UNSPLIT: np.arange(len(dataset.images))}
    name = SPLIT_SPELLINGS.get(split.lower(), split)
    if name not in choices:
        raise PlainnetError(f"The data has no split {split!r}. Choose from: {', '.join(choices)}.")
    return name, unseen(choices[name], seen, name) if name in HELD_OUT else choices[name]

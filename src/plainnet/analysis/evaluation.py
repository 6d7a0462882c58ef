"""Score a model, or an ensemble, on the right part of a data set."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from plainnet import processes
from plainnet.analysis.protocols import PROTOCOLS, choose_scales
from plainnet.analysis.report import table_beside, write_report
from plainnet.analysis.scoring import score
from plainnet.arguments import type_checked
from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Dataset
from plainnet.data.findings import tell
from plainnet.data.reading import Reading
from plainnet.data.sources import DataSource, checked, locate
from plainnet.data.splits import HELD_OUT, has_held_out_split, unseen
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.model.infer import with_levels
from plainnet.model.loading import ModelSource, as_model
from plainnet.options import Runtime
from plainnet.outputs import check_replaceable, output_path
from plainnet.runtime import computing
from plainnet.terminal import say, silenced

_SHARE_OF_ITS_OWN_TEST_SET = 0.25  # data with less of a model's test images is other data, which only overlaps


@Reading.as_keywords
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
    **options: Any,
) -> dict[str, Any]:
    """Accuracy on the test split, else the validation split, else all that the model has not seen.

    Several models make an ensemble, which averages their probabilities. Those given by path are loaded on `device`.
    `report` names an HTML file to write.
    """
    check_choice("protocol", protocol, PROTOCOLS)
    page = None if report is None else processes.rank_zero_only(output_path)(report, ".html", "--report")
    if page is not None:
        processes.rank_zero_only(check_replaceable)(table_beside(page), ".csv")
    with silenced(quiet), computing(runtime := Runtime(precision=precision, threads=threads)):
        given = [model] if isinstance(model, Model | str | os.PathLike) else model
        models = [as_model(each, device) for each in given]
        if not models:
            raise PlainnetError("Give at least one model to evaluate.")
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
        seen = dataset.related(dataset.among(np.concatenate([each.trained_on() for each in models])))
        splits = _splits_as_trained(models, dataset, seen)
        name, rows = _choose_rows(dataset, splits, seen, split)
        outcomes = score(models, dataset, name, rows, runtime, protocol, scales)
        if page is not None:
            first = models[0]
            settings = {
                "data": dataset.location,
                "architecture": [each.architecture for each in models],
                "options": first.options.given(),
                "preprocessing": asdict(first.preprocessing),
                "protocol": protocol,
                "scales": choose_scales(first, protocol, scales),
                "precision": precision,
            }
            processes.rank_zero_only(write_report)(page, first, outcomes, splits, settings, runtime)
            say(f"Wrote {page} and {table_beside(page)}")
        return {name: figure for name, figure in asdict(outcomes.score).items() if name != "temperature"}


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
        split = next((name for name in HELD_OUT if name in splits), UNSPLIT)
        if not has_held_out_split(dataset) and split != UNSPLIT:
            say(f"The model was trained on this data, so only the {len(splits[split]):,} images held out are scored.")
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

"""What both kinds of run share: the model as it begins, and how it is saved, scored and reported once it is fitted."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from plainnet import processes
from plainnet.analysis.report import write_report
from plainnet.analysis.scoring import run_models, score
from plainnet.data.known import name_classes
from plainnet.data.splits import CROSS_VALIDATION, NEVER_HELD_OUT, Split, is_copy_of, pack, unpack
from plainnet.model import Model
from plainnet.model.description import Provenance, quick_digest
from plainnet.model.familiarity import Familiarity
from plainnet.model.out_of_fold import OutOfFold
from plainnet.tasks import TASKS, Loss
from plainnet.training.init import first_network
from plainnet.training.progress import advise_fine_tuning
from plainnet.training.run_folder import Epoch, RunFolder, named_columns
from plainnet.training.setup import Setup


@dataclass(frozen=True)
class Fitted:
    model: Model
    history: list[Epoch]
    temperature: float | None = None
    out_of_fold: np.ndarray | None = None
    """The activated outputs for each training image."""
    familiarity: Familiarity | None = None
    features: tuple[np.ndarray, Tensor] | None = None
    """Some rows of the data, and what the head takes for each."""
    batch: Tensor | None = None
    """The pixels of the first that it trained on."""


def first_model(setup: Setup, images: Sequence[np.ndarray]) -> Model:
    """With the provenance of one that has had no epoch yet. `images` are the training images."""
    settings = setup.settings
    net = processes.rank_zero_only(first_network)(setup, images).to(settings.config.device)
    classes, wnids = name_classes(setup.dataset.classes)
    split = Split.of(setup.dataset, setup.splits)
    provenance = Provenance(
        epochs_done=0,
        epochs_planned=settings.recipe.epochs,
        split=split,
        inherited="" if setup.start is None else pack(np.setdiff1d(setup.start.trained_on(), unpack(split.train))),
        reading=replace(settings.config.reading(), images=None),
    )
    task = TASKS[setup.dataset.task]
    return Model(
        net=net, task=task, classes=classes, wnids=wnids, preprocessing=settings.preprocessing, provenance=provenance
    )


def with_history(model: Model, history: Sequence[Epoch]) -> Provenance:
    """Its curves leave out the clock, so that equal runs give equal files."""
    assert model.provenance is not None
    columns = named_columns(history, model.task)
    curves = {name: values for name, values in columns.items() if name.startswith(("train_", "validation_"))}
    return replace(model.provenance, epochs_done=len(history), curves=curves)


@torch.no_grad()
def in_model_units(head: nn.Linear, loss: Loss) -> None:
    head.weight.mul_(loss.scale[:, None])
    head.bias.mul_(loss.scale).add_(loss.shift)


def conclude(setup: Setup, fitted: Fitted, folder: RunFolder) -> None:
    """Save the model. Then comes the run's one look at its test images, or at what its folds predicted."""
    settings = setup.settings
    dataset = setup.dataset
    splits = setup.splits
    model = fitted.model
    exact = replace(settings.config, precision="exact")
    record = folds = outputs = None
    if setup.folds is not None and fitted.out_of_fold is not None:
        is_held = setup.folds != NEVER_HELD_OUT
        split = CROSS_VALIDATION
        rows, folds, outputs = (each[is_held] for each in (splits["train"], setup.folds, fitted.out_of_fold))
        record = OutOfFold.of(dataset, rows, folds, outputs)
    else:
        held = "test" if "test" in splits and settings.scores_test else "validation"
        rows = splits[held]
        split = "train" if is_copy_of(dataset, rows, splits["train"]) else held
    learnt = {"out_of_fold": record, "familiarity": fitted.familiarity, "network": quick_digest(model.net)}
    model.provenance = replace(with_history(model, fitted.history), **learnt)  # type: ignore[arg-type]
    processes.rank_zero_only(model.write)(folder.model_file)

    outputs = run_models([model], dataset, split, rows, exact)[0] if outputs is None else outputs
    outcomes = score(model, dataset, split, rows, outputs, settings.config.sensitivity, folds)
    shown = asdict(settings) | {"versions": None, "temperature": fitted.temperature and round(fitted.temperature, 4)}
    report = processes.rank_zero_only(write_report)
    report(folder.report_file, model, outcomes, splits, shown, exact, fitted.batch, fitted.features)
    folder.write_history(fitted.history, model.task, is_last=True)
    folder.write_result(replace(outcomes.score, temperature=fitted.temperature))
    folder.clear(folder.folds_folder, folder.features_file)
    advise_fine_tuning(setup, outcomes.score)

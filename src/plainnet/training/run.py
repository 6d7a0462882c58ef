"""Start a run, or take one up again."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from plainnet import processes
from plainnet.arguments import type_checked
from plainnet.data.dataset import Dataset
from plainnet.data.known import RUN_MARKER, are_wnids
from plainnet.data.sources import DataSource, locate, read_located
from plainnet.data.splits import fewer, make_splits
from plainnet.devices import choose_device
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.model import Model, load
from plainnet.model.loading import ModelSource, load_public, own_model_file
from plainnet.model.model import training_digests
from plainnet.nets.architectures import WITH_PUBLIC_WEIGHTS
from plainnet.nets.options import Options
from plainnet.runtime import choose_threads
from plainnet.terminal import say, silenced, warn
from plainnet.training.announcement import announce
from plainnet.training.completion import finish_run
from plainnet.training.folder import Result, RunFolder
from plainnet.training.plan import Request, default_weights, plan_run
from plainnet.training.run_data import decode
from plainnet.training.settings import Settings


@dataclass(kw_only=True, eq=False)
class TrainedModel(Model):
    """A model, with the run that made it."""

    run: Path
    result: Result


@dataclass(frozen=True)
class Plan:
    """A run that is ready to begin."""

    dataset: Dataset
    splits: dict[str, np.ndarray]
    settings: Settings
    start: Model | None


@type_checked()
def train(
    data: DataSource,
    *,
    arch: str | None = None,
    weights: ModelSource | None = None,
    head_only: bool = False,
    train_from: str | None = None,
    recipe: str = "tuned",
    epochs: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    images_per_pass: int | None = None,
    learning_rate: float | None = None,
    mirror: bool | None = None,
    symmetric: bool | None = None,
    shift: int | None = None,
    cutout: int | None = None,
    colour_noise: float | None = None,
    colour_jitter: float | None = None,
    balance: bool | None = None,
    fit: str | None = None,
    scale: int | Sequence[int] | None = None,
    validation: float | None = None,
    train_images: int | None = None,
    device: str = "auto",
    precision: str = "fast",
    threads: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> TrainedModel:
    """Train a network on `data` and write the run folder `out`, as `plainnet train` does.

    `options` change the network, as in `build`. Nothing is written until every image has been read.
    """
    with silenced(quiet):
        request = make_request(locals())
        folder = None if out is None else RunFolder(user_path(out))
        if folder is not None:
            folder.check_unused()
        return _trained_model(carry_out(make_plan(request), folder), request.device)


def make_request(arguments: Mapping[str, Any]) -> Request:
    """From all of `train`'s arguments, by name."""
    resolved: dict[str, Any] = {
        "data": locate(arguments["data"]),
        "options": Options.from_keywords(arguments["options"]),
        "weights": None if arguments["weights"] is None else _lasting_name(arguments["weights"]),
        "device": str(choose_device(arguments["device"], explain=True)),
        "threads": choose_threads(arguments["threads"]),
    }
    return Request(**{field.name: arguments[field.name] for field in fields(Request)} | resolved)


def make_plan(request: Request, dataset: Dataset | None = None) -> Plan:
    start = None if request.weights is None else _load_weights(request.weights)
    dataset = dataset or read_located(request.data, request.threads)
    if start is None and (public := default_weights(request, dataset)):
        start, request = load_public(public), replace(request, weights=public)
    if request.weights in WITH_PUBLIC_WEIGHTS and are_wnids(dataset.classes):
        warn("The public weights trained on ImageNet. Imagenette's validation photos are among those they saw.")
    splits = make_splits(dataset, request.seed, request.validation, training_digests(start))
    if request.train_images is not None:
        splits["train"] = fewer(dataset, splits["train"], request.train_images, request.seed)
    return Plan(dataset, splits, plan_run(request, dataset, splits["train"], start), start)


def carry_out(plan: Plan, folder: RunFolder | None) -> RunFolder:
    """Train into `folder`, or else into a new one under runs/."""
    settings = plan.settings
    announce(settings, plan.dataset, plan.splits)
    decoded = decode(plan.dataset, plan.splits, settings, settings.data)
    if plan.start is None:
        fitted = settings.preprocessing.fitted_to(decoded.train.pixels, settings.recipe.standardise)
        settings = replace(settings, preprocessing=fitted)
    name = f"{Path(settings.data).name.partition('.')[0]}-{settings.architecture}"
    folder = (folder or RunFolder(Path("runs") / name)).begin(
        settings, plan.dataset, plan.splits, or_next=folder is None
    )
    with folder.locked():
        finish_run(folder, settings, decoded, plan.start)
    return folder


@type_checked()
def resume(
    run: str | os.PathLike[str],
    *,
    data: DataSource | None = None,
    images_per_pass: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    quiet: bool = False,
) -> TrainedModel:
    """Carry a run on from where it was last saved. `data` says where the same data is now, if it has moved."""
    folder = RunFolder(user_path(run))
    settings = folder.read_settings()
    with silenced(quiet):
        if folder.is_finished():
            say(f"{folder.path} has already finished.")
            return _trained_model(folder, str(choose_device(device or "cpu")))
        folder.check_resumable()
        usual_threads = settings.threads if settings.processes == processes.team().size else None
        settings = replace(
            settings,
            images_per_pass=settings.images_per_pass if images_per_pass is None else images_per_pass,
            device=str(choose_device(settings.device if device is None else device)),
            precision=settings.precision if precision is None else precision,
            threads=choose_threads(usual_threads if threads is None else threads),
        )
        if data is None and Path(settings.data).is_absolute() and not Path(settings.data).exists():
            raise PlainnetError(f"The run's data is no longer at {settings.data}. Say where it is with --data.")
        location = settings.data if data is None else locate(data)
        dataset, recorded = read_located(location, settings.threads), folder.read_splits()
        if dataset.fingerprint() == settings.data_fingerprint:
            splits = recorded.checked(len(dataset.images), folder.splits_file)
        elif found := recorded.without_lost_tests(dataset, folder.splits_file):
            dataset, splits = found
        else:
            raise PlainnetError(f"{data or settings.data} is not the data that this run began on. Start a new run.")
        with folder.locked():
            finish_run(folder, settings, decode(dataset, splits, settings, location), _start_again(folder, settings))
        return _trained_model(folder, settings.device)


@processes.first_only
def _start_again(folder: RunFolder, settings: Settings) -> Model | None:
    """The run's own model holds all that its checkpoint leaves out, so the starting weights may be gone by then."""
    if settings.weights is None:
        return None
    with silenced(True):
        if folder.checkpoint_file.exists() and folder.model_file.exists():
            return load(folder.model_file)
    return _load_weights(settings.weights)


def _load_weights(name: str) -> Model:
    return load_public(name) if name in WITH_PUBLIC_WEIGHTS else load(name)


def _lasting_name(weights: ModelSource) -> str:
    """One that `resume` can follow from any folder."""
    path = user_path(weights)
    return str(path.resolve()) if own_model_file(weights) or (path / RUN_MARKER).exists() else os.fspath(weights)


def _trained_model(folder: RunFolder, device: str) -> TrainedModel:
    model = processes.first_only(load)(folder.model_file)
    model.net.to(device)
    return TrainedModel(**vars(model), run=folder.path, result=folder.read_result())

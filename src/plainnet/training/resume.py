"""Take a stopped run up again."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from plainnet import processes
from plainnet.arguments import type_checked
from plainnet.data.dataset import IN_MEMORY
from plainnet.data.sources import DataSource, locate, read_dataset, read_listing
from plainnet.devices import choose_device
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.model import Model, load
from plainnet.runtime import computing, resolve
from plainnet.terminal import say, silenced
from plainnet.training.run_folder import RunFolder, TrainedModel
from plainnet.training.setup import Settings, Setup, load_weights
from plainnet.training.train import finish_run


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
    located = None if data is None else locate(data)
    folder = RunFolder(user_path(run))
    settings = folder.read_settings()
    with silenced(quiet):
        if folder.is_finished():
            if not isinstance(located, str | None):
                read_listing(located, settings.config.reading())  # which refuses what is not data
            say(f"{folder.path} has already finished.")
            return folder.trained_model(str(choose_device(device or "cpu")))
        if settings.recipe.descends:
            folder.check_resumable()
        config = settings.config
        if config.processes != processes.world().size:
            config = replace(config, threads=None)
        given = {"images_per_pass": images_per_pass, "device": device, "precision": precision, "threads": threads}
        config = resolve(replace(config, **{name: value for name, value in given.items() if value is not None}))  # type: ignore[arg-type]
        if data is None and settings.data == IN_MEMORY:
            raise PlainnetError("The run's data was in memory. Give it again: plainnet.resume(run, data=...).")
        if data is None and Path(settings.data).is_absolute() and not Path(settings.data).exists():
            raise PlainnetError(f"The run's data is no longer at {settings.data}. Say where it is with --data.")
        with computing(config):
            _go_on(folder, replace(settings, config=config), settings.data if located is None else located)
        return folder.trained_model(config.device)


def _go_on(folder: RunFolder, settings: Settings, located: DataSource) -> None:
    dataset = read_dataset(located, settings.config.reading())
    recorded = folder.read_splits()
    if dataset.fingerprint() == settings.data_fingerprint:
        splits = recorded.checked(len(dataset.images), folder.splits_file)
    elif found := recorded.without_lost_tests(dataset, folder.splits_file):
        dataset, splits = found
    else:
        raise PlainnetError(f"{dataset.location} is not the data that this run began on. Start a new run.")
    with folder.locked():
        folds = None if recorded.folds is None else np.array(recorded.folds)
        setup = Setup(settings, dataset, splits, _starting_weights(folder, settings), folds)
        finish_run(setup, setup.load_images(), folder)


@processes.rank_zero_only
def _starting_weights(folder: RunFolder, settings: Settings) -> Model | None:
    """The run's own model holds all that its checkpoint leaves out, so the first weights may be gone by then."""
    if settings.config.weights and folder.checkpoint_file.exists() and folder.model_file.exists():
        with silenced(True):
            return load(folder.model_file)
    return load_weights(settings.config.weights)

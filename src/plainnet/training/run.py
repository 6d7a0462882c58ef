"""Start a run or take one up again: read the data, train, calibrate, and score the held-out split once."""

import os
import shlex
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from plainnet.analysis.evaluation import score
from plainnet.data.dataset import Dataset
from plainnet.data.known import mirroring_is_harmless
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.sources import DataSource, locate, read_dataset
from plainnet.data.splits import has_held_out_split, make_splits
from plainnet.engine import PRECISIONS
from plainnet.errors import NotFiniteError, PlainnetError, check_choice
from plainnet.model import Model, load
from plainnet.model.file import check_tensors
from plainnet.model.provenance import Provenance, pack_digests
from plainnet.nets.architectures import find_architecture
from plainnet.runtime import choose_device, choose_threads, computing
from plainnet.terminal import duration, progress, say, silenced
from plainnet.training.folder import Result, RunFolder
from plainnet.training.loop import Epoch, Labelled, Trainer
from plainnet.training.recipes import RECIPES, adapt_recipe
from plainnet.training.settings import Settings, check_seed

_FEWEST_IMAGES_FOR_VGG16 = 10_000


@dataclass(kw_only=True, eq=False)
class TrainedModel(Model):
    """A model, with the run that made it."""

    run: Path
    result: Result


def train(
    data: DataSource,
    *,
    arch: str | None = None,
    recipe: str = "tuned",
    epochs: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    mirror: bool | None = None,
    validation: float | None = None,
    device: str = "auto",
    precision: str = "fast",
    threads: int | None = None,
    quiet: bool = False,
) -> TrainedModel:
    """Train a network on `data` and write the run folder `out`, as `plainnet train` does.

    Nothing is written until the settings have been checked and every image has been read.
    """
    check_choice("recipe", recipe, RECIPES)
    check_choice("precision", precision, PRECISIONS)
    check_seed(seed)
    if arch is not None:
        find_architecture(arch)
    if validation is not None and not 0 <= validation <= 0.5:
        raise PlainnetError(f"validation must be a share from 0 to 0.5, not {validation}.")
    device, threads, location = str(choose_device(device)), choose_threads(threads), locate(data)
    folder = None if out is None else RunFolder(Path(out).expanduser())
    if folder is not None:
        folder.check_unused()

    with silenced(quiet):
        dataset = read_dataset(location)
        splits = make_splits(dataset, seed, validation)
        images = len(splits["train"])
        arch = arch or ("vgg16_cifar" if images >= _FEWEST_IMAGES_FOR_VGG16 else "vgg11_cifar")
        mirror = mirroring_is_harmless(dataset.classes) if mirror is None else mirror
        adapted = adapt_recipe(RECIPES[recipe], images, mirror, epochs, batch_size, learning_rate)
        preprocessing = Preprocessing(size=find_architecture(arch).input_size)
        decoded = _decode(dataset, splits, preprocessing)
        settings = Settings(
            data=location,
            data_fingerprint=dataset.fingerprint(),
            architecture=arch,
            recipe_name=recipe,
            recipe=adapted,
            preprocessing=preprocessing.fitted_to(decoded["train"].pixels),
            seed=seed,
            device=device,
            precision=precision,
            threads=threads,
            versions={package: version(package) for package in ("plainnet", "torch", "numba", "numpy")},
        )
        folder = folder or RunFolder.first_free(Path("runs") / f"{Path(location).name.partition('.')[0]}-{arch}")
        with folder.locked():
            folder.check_unused()
            folder.begin(settings, splits)
            _finish_run(folder, settings, dataset, splits, decoded)
        return _trained_model(folder, device)


def resume(
    run: str | os.PathLike[str],
    *,
    data: DataSource | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    quiet: bool = False,
) -> TrainedModel:
    """Carry a run on from its last whole epoch. `data` says where the same data is now, if it has moved."""
    folder = RunFolder(Path(run).expanduser())
    settings = folder.read_settings()
    with silenced(quiet):
        if folder.result_file.exists() and folder.model_file.exists():
            say(f"{folder.path} has already finished.")
            return _trained_model(folder, device or "cpu")
        settings = replace(
            settings,
            device=str(choose_device(device or settings.device)),
            precision=precision or settings.precision,
            threads=choose_threads(settings.threads if threads is None else threads),
        )
        if data is None and Path(settings.data).is_absolute() and not Path(settings.data).exists():
            raise PlainnetError(f"The run's data is no longer at {settings.data}. Say where it is with --data.")
        dataset = read_dataset(data or settings.data)
        if dataset.fingerprint() != settings.data_fingerprint:
            raise PlainnetError(f"{data or settings.data} is not the data that this run began on. Start a new run.")
        splits = folder.read_splits(len(dataset.images))
        with folder.locked():
            folder.remove_partial_files()
            _finish_run(folder, settings, dataset, splits, _decode(dataset, splits, settings.preprocessing))
        return _trained_model(folder, settings.device)


def _trained_model(folder: RunFolder, device: str) -> TrainedModel:
    return TrainedModel(**vars(load(folder.model_file, device)), run=folder.path, result=folder.read_result())


def _decode(dataset: Dataset, splits: dict[str, np.ndarray], preprocessing: Preprocessing) -> dict[str, Labelled]:
    counts = ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items())
    names = ", ".join(dataset.classes[:10]) + (", ..." if len(dataset.classes) > 10 else "")
    say(f"Images: {counts}")
    say(f"{len(dataset.classes)} classes: {names}")
    return {
        name: Labelled(preprocessing.pixels(dataset.select(rows)), torch.from_numpy(dataset.labels[rows]))
        for name, rows in ({"validation": np.arange(0)} | splits).items()
    }


def _finish_run(
    folder: RunFolder, settings: Settings, dataset: Dataset, splits: dict[str, np.ndarray], decoded: dict[str, Labelled]
) -> None:
    recipe, mirroring = settings.recipe, "off" if settings.recipe.augmentation.mirror == "never" else "on"
    say(
        f"Training {settings.architecture} on {settings.device} into {folder.path}: {settings.recipe_name} recipe, "
        f"{recipe.epochs} epochs, batch {recipe.batch_size}, mirroring {mirroring}"
    )
    with computing(settings.precision, settings.threads), torch.random.fork_rng(), torch.enable_grad():
        trainer = Trainer(settings, list(dataset.classes), decoded["train"], decoded["validation"])
        provenance = Provenance(
            epochs_done=recipe.epochs,
            epochs_planned=recipe.epochs,
            validation_images=pack_digests(dataset.digests[splits.get("validation", np.arange(0))]),
            training_images="" if has_held_out_split(dataset) else pack_digests(dataset.digests[splits["train"]]),
        )
        try:
            _train_epochs(folder, trainer, provenance)
        except KeyboardInterrupt:
            say(f"Stopped. To go on from the last whole epoch: plainnet resume {shlex.quote(str(folder.path))}")
            raise
        temperature = trainer.calibrate()
    trainer.model.provenance = provenance
    trainer.model.save(folder.model_file)
    split = "test" if "test" in decoded else "validation"
    pixels, labels = decoded[split]
    figures = score(trainer.model, split, list(pixels.numpy()), labels, threads=settings.threads)
    folder.write_result(Result(**figures, temperature=temperature))


def _train_epochs(folder: RunFolder, trainer: Trainer, provenance: Provenance) -> None:
    epochs, steps = trainer.settings.recipe.epochs, trainer.steps_per_epoch
    history: list[Epoch] = []
    if folder.checkpoint_file.exists():
        state, history = folder.read_checkpoint()
        check_tensors(state, trainer.state(), folder.checkpoint_file, "the run's settings")
        trainer.restore(state)
        folder.write_history(history)
        say(f"Resuming after epoch {len(history)}")
    with progress("Training", epochs * steps, len(history) * steps) as advance:
        for index in range(len(history), epochs):
            try:
                history.append(trainer.run_epoch(index, advance))
            except NotFiniteError as error:
                kept = f"{folder.path} keeps the state after epoch {index}" if index else "No model was saved"
                raise PlainnetError(
                    f"Training diverged in epoch {index + 1}: the loss or the weights became NaN or infinite. {kept}. "
                    f"Train again with a --learning-rate below {trainer.settings.recipe.learning_rate:g}."
                ) from error
            folder.write_checkpoint(trainer.state(), history)
            if len(history) < epochs:  # the last epoch's model is saved once it is calibrated
                trainer.model.provenance = replace(provenance, epochs_done=len(history))
                trainer.model.save(folder.model_file)
            folder.write_history(history)
            say(_epoch_line(history[-1], epochs))


def _epoch_line(row: Epoch, epochs: int) -> str:
    validation = "" if row.validation_top1 is None else f"  validation {row.validation_top1:6.2%}"
    left = f", {duration(row.seconds * (epochs - row.epoch))} left" if row.epoch < epochs else ""
    return (
        f"Epoch {row.epoch:{len(str(epochs))}}/{epochs}  loss {row.train_loss:.4f}  train {row.train_top1:6.2%}"
        f"{validation}  {duration(row.seconds)}{left}"
    )

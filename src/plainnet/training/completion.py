"""Take a run from wherever it stands to its end: the remaining epochs, calibration, and one score."""

import shlex
from dataclasses import dataclass, replace

import numpy as np
import torch

from plainnet.analysis.evaluation import score
from plainnet.data.dataset import Dataset
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.splits import has_held_out_split
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.model import Model
from plainnet.model.file import check_tensors
from plainnet.model.provenance import Provenance, pack_digests
from plainnet.runtime import computing, own_random_state
from plainnet.terminal import abridged, duration, progress, say, warn
from plainnet.training.folder import Result, RunFolder
from plainnet.training.history import Epoch, guessing_loss
from plainnet.training.loop import Labelled, Trainer
from plainnet.training.settings import Settings

_STEPS_BEFORE_A_LOSS_IS_FLAT = 50


@dataclass(frozen=True)
class RunData:
    dataset: Dataset
    splits: dict[str, np.ndarray]
    train: Labelled
    validation: Labelled


def decode(dataset: Dataset, splits: dict[str, np.ndarray], preprocessing: Preprocessing) -> RunData:
    say("Images: " + ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items()))
    say(f"{len(dataset.classes)} classes: {abridged(dataset.classes)}")
    train, validation, test = (splits.get(name, np.arange(0)) for name in ("train", "validation", "test"))
    for image in dataset.select(test):  # only so that a bad file is found now, and not after the last epoch
        preprocessing.rescale(image, preprocessing.size)
    return RunData(
        dataset,
        splits,
        Labelled(preprocessing.training_pixels(dataset.select(train)), torch.from_numpy(dataset.labels[train])),
        Labelled(preprocessing.pixels(dataset.select(validation)), torch.from_numpy(dataset.labels[validation])),
    )


def finish_run(folder: RunFolder, settings: Settings, data: RunData, start: Model | None) -> None:
    recipe, mirroring = settings.recipe, "off" if settings.recipe.augmentation.mirror == "never" else "on"
    say(
        f"Training {settings.architecture} on {settings.device} into {folder.path}: {settings.recipe_name} recipe, "
        f"{recipe.epochs} epochs, batch {recipe.batch_size}, mirroring {mirroring}"
    )
    dataset, splits = data.dataset, data.splits
    provenance = Provenance(
        epochs_done=recipe.epochs,
        epochs_planned=recipe.epochs,
        validation_images=pack_digests(dataset.digests[splits.get("validation", np.arange(0))]),
        training_images="" if has_held_out_split(dataset) else pack_digests(dataset.digests[splits["train"]]),
    )
    with computing(settings.precision, settings.threads), own_random_state(settings.device), torch.enable_grad():
        try:
            trainer = Trainer(settings, list(dataset.classes), data.train, data.validation, start)
            _train_epochs(folder, trainer, provenance)
            temperature, model = trainer.calibrate(), replace(trainer.model, provenance=provenance)
            del trainer  # and with it the optimisers' memory
            model.save(folder.model_file)
            split = "test" if "test" in splits else "validation"
            figures = score([model], dataset, split, splits[split], threads=settings.threads)
        except KeyboardInterrupt:
            say(f"Stopped. To go on from the last whole epoch: plainnet resume {shlex.quote(str(folder.path))}")
            raise
    folder.write_result(Result(**figures, temperature=temperature))


def _train_epochs(folder: RunFolder, trainer: Trainer, provenance: Provenance) -> None:
    epochs, steps, warned = trainer.settings.recipe.epochs, len(trainer.batches), False
    history = _restore(folder, trainer) if folder.checkpoint_file.exists() else []
    with progress("Training", epochs * steps, len(history) * steps) as advance:
        for index in range(len(history), epochs):
            try:
                history.append(trainer.run_epoch(history, advance))
            except NotFiniteError as error:
                kept = f"{folder.path} keeps the state after epoch {index}" if index else "No model was saved"
                raise PlainnetError(
                    f"Training diverged in epoch {index + 1}: the loss or the weights became NaN or infinite. {kept}. "
                    f"Train again with a --learning-rate below {trainer.settings.recipe.learning_rate:g}."
                ) from error
            folder.write_checkpoint(trainer.state(), history)
            if len(history) < epochs:  # the last epoch's model is saved once it is calibrated
                replace(trainer.model, provenance=replace(provenance, epochs_done=len(history))).save(folder.model_file)
            folder.write_history(history)
            say(_epoch_line(history[-1], epochs))
            if (
                not warned
                and len(history) >= 3
                and len(history) * steps >= min(_STEPS_BEFORE_A_LOSS_IS_FLAT, epochs * steps)
            ):
                warned = _diagnose_flat_loss(trainer, history[-1])


def _restore(folder: RunFolder, trainer: Trainer) -> list[Epoch]:
    state, history = folder.read_checkpoint()
    check_tensors(state, trainer.state(), folder.checkpoint_file, "the run's settings")
    trainer.restore(state)
    folder.write_history(history)
    say(f"Resuming after epoch {len(history)}")
    return history


def _diagnose_flat_loss(trainer: Trainer, latest: Epoch) -> bool:
    settings = trainer.settings
    floor = guessing_loss(trainer.train.labels.numpy(), len(trainer.model.classes), settings.recipe.label_smoothing)
    if is_flat := latest.train_loss > 0.99 * floor:
        cure = "--batch-norm" if settings.recipe_name == "tuned" else "--recipe tuned"
        warn(
            f"The network is not learning: its loss is {latest.train_loss:.3f}, and guessing scores {floor:.3f}. "
            f"Try a --learning-rate below {settings.recipe.learning_rate:g} or {cure}, and check the labels."
        )
    return is_flat


def _epoch_line(row: Epoch, epochs: int) -> str:
    validation = "" if row.validation_top1 is None else f"  validation {row.validation_top1:6.2%}"
    left = f", {duration(row.seconds * (epochs - row.epoch))} left" if row.epoch < epochs else ""
    return (
        f"Epoch {row.epoch:{len(str(epochs))}}/{epochs}  loss {row.train_loss:.4f}  train {row.train_top1:6.2%}"
        f"{validation}  {duration(row.seconds)}{left}"
    )

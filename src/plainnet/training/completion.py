"""Take a run from wherever it stands to its end: the remaining epochs, calibration, a score and a report."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from plainnet.analysis.evaluation import score
from plainnet.analysis.report import write_report
from plainnet.data.dataset import Dataset, Sample
from plainnet.data.splits import is_copy_of
from plainnet.data.store import ImageStore
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.model import Model
from plainnet.model.file import check_tensors
from plainnet.model.model import training_digests
from plainnet.model.provenance import Provenance, pack_digests
from plainnet.parallel import in_parallel
from plainnet.runtime import computing, own_random_state
from plainnet.terminal import abridged, counted, duration, is_quiet, progress, say, warn
from plainnet.training.folder import Result, RunFolder
from plainnet.training.forecast import expected_seconds
from plainnet.training.history import Epoch, curves
from plainnet.training.loop import Labelled, Trainer
from plainnet.training.settings import Settings

_STEPS_BEFORE_A_LOSS_IS_FLAT = 50


@dataclass(frozen=True)
class RunData:
    dataset: Dataset
    splits: dict[str, np.ndarray]
    train: Labelled
    validation: Labelled


def announce(settings: Settings, dataset: Dataset, splits: dict[str, np.ndarray]) -> None:
    """What was found and what will be done, before any of the slow work."""
    if is_quiet():  # the forecast runs a probe
        return
    recipe, counts = settings.recipe, {name: len(rows) for name, rows in splits.items()}
    skipped = f"; {len(dataset.skipped):,} skipped" if dataset.skipped else ""
    groups = "" if dataset.groups is None else f", in {len(set(dataset.groups)):,} groups"
    say("Images: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()) + groups + skipped)
    sizes = zip(dataset.classes, np.bincount(dataset.labels, minlength=len(dataset.classes)), strict=True)
    say(f"{len(dataset.classes):,} classes: " + abridged([f"{name} ({size:,})" for name, size in sizes]))
    if settings.weights is None:
        choice = f"Training {settings.architecture} from scratch"
    else:
        part = "the head of " if recipe.optimiser == "none" else ""
        choice = f"Fine-tuning {part}{settings.architecture} from the weights {settings.weights}"
    mirroring = "off" if recipe.augmentation.mirror == "never" else "built in" if recipe.symmetric else "on"
    method = f"{settings.recipe_name} recipe, {recipe.epochs} epochs, batch {recipe.batch_size}, mirroring {mirroring}"
    balance = ", uneven classes balanced" if recipe.balanced else ""
    say(f"{choice} on {settings.device}: {'cached features' if recipe.optimiser == 'none' else method}{balance}")
    say(f"Input: {settings.preprocessing.describe()}")
    seconds = expected_seconds(settings, len(dataset.classes), counts)
    say(f"Expected time: about {duration(round(seconds, -1 if seconds < 600 else -2))}")


def decode(dataset: Dataset, splits: dict[str, np.ndarray], settings: Settings) -> RunData:
    preprocessing, threads = settings.preprocessing, settings.threads
    scale = settings.recipe.augmentation.stored_scale(preprocessing)
    train, validation = (splits.get(name, np.arange(0)) for name in ("train", "validation"))
    with progress("Decoding images", len(train) + len(validation)) as advance:

        def store(rows: np.ndarray, prepare: Callable[[Sample], np.ndarray]) -> Labelled:
            images = counted(in_parallel(prepare, dataset.select(rows), threads), advance)
            return Labelled(ImageStore(images), torch.from_numpy(dataset.labels[rows]))

        training = store(train, lambda image: preprocessing.rescale(image, scale))
        return RunData(dataset, splits, training, store(validation, preprocessing.view))


def finish_run(folder: RunFolder, settings: Settings, data: RunData, start: Model | None) -> None:
    dataset, splits = data.dataset, data.splits
    provenance = Provenance(
        epochs_done=0,
        epochs_planned=settings.recipe.epochs,
        validation_images=pack_digests(dataset.signatures(splits.get("validation", np.arange(0)))),
        training_images=pack_digests(np.concatenate([dataset.signatures(splits["train"]), training_digests(start)])),
    )
    with computing(settings.precision, settings.threads), own_random_state(settings.device), torch.enable_grad():
        try:
            trainer = Trainer(settings, list(dataset.classes), data.train, data.validation, start)
            history = _train_epochs(folder, trainer, provenance)
            temperature, model = trainer.calibrate(), _model_after(trainer, provenance, history)
            batch = next(trainer.batches.epoch(0)).pixels.cpu() if trainer.optimisers else None
            del trainer  # and with it the optimisers' memory
            model.save(folder.model_file)
            held = "test" if "test" in splits and settings.scores_test else "validation"
            split = "train" if is_copy_of(dataset, splits[held], splits["train"]) else held
            outcomes = score([model], dataset, split, splits[held], threads=settings.threads)
            shown = asdict(settings) | {"versions": None, "temperature": round(temperature, 4)}
            write_report(folder.report_file, model, outcomes, splits, shown, batch, settings.threads)
        except KeyboardInterrupt:
            say(f"Stopped. To go on from the last whole epoch: plainnet resume {shlex.quote(str(folder.path))}")
            raise
    folder.write_result(Result(**outcomes.score(), temperature=temperature))


def _model_after(trainer: Trainer, provenance: Provenance, history: list[Epoch]) -> Model:
    return replace(trainer.model, provenance=replace(provenance, epochs_done=len(history), curves=curves(history)))


def _train_epochs(folder: RunFolder, trainer: Trainer, provenance: Provenance) -> list[Epoch]:
    epochs, steps, warned = trainer.settings.recipe.epochs, len(trainer.batches), False
    history = _restore(folder, trainer) if folder.checkpoint_file.exists() else []
    images = len(trainer.train.labels)
    with progress("Training", epochs * images, len(history) * images) as advance:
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
                _model_after(trainer, provenance, history).save(folder.model_file)
            folder.write_history(history)
            say(_epoch_line(history[-1], epochs))
            if (
                not warned
                and len(history) >= 3
                and len(history) * steps >= min(_STEPS_BEFORE_A_LOSS_IS_FLAT, epochs * steps)
            ):
                warned = _diagnose_flat_loss(trainer, history[-1])
    return history


def _restore(folder: RunFolder, trainer: Trainer) -> list[Epoch]:
    state, history = folder.read_checkpoint()
    check_tensors(state, trainer.state(), folder.checkpoint_file, "the run's settings")
    trainer.restore(state)
    folder.write_history(history)
    say(f"Resuming after epoch {len(history)}")
    return history


def _diagnose_flat_loss(trainer: Trainer, latest: Epoch) -> bool:
    settings = trainer.settings
    floor = trainer.loss.of_guessing(settings.recipe.label_smoothing)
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

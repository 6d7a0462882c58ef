"""Take a run from wherever it stands to its end: the remaining epochs, calibration, a score and a report."""

import time
from dataclasses import asdict, replace

import numpy as np
import torch

from plainnet import processes
from plainnet.analysis.evaluation import score
from plainnet.analysis.report import write_report
from plainnet.data.splits import is_copy_of
from plainnet.errors import NotFiniteError, PlainnetError, WriteError
from plainnet.files import shell_word
from plainnet.model import Model
from plainnet.model.file import check_tensors
from plainnet.model.model import training_digests
from plainnet.model.provenance import Provenance, pack_digests
from plainnet.runtime import computing, own_random_state
from plainnet.terminal import duration, progress, say, so_many, warn
from plainnet.training.folder import Result, RunFolder
from plainnet.training.history import Epoch, Partway, curves
from plainnet.training.interruptions import Interruptions
from plainnet.training.loop import Trainer
from plainnet.training.run_data import RunData
from plainnet.training.settings import Settings

_STEPS_BEFORE_A_LOSS_IS_FLAT = 50
_SECONDS_BETWEEN_SAVES = 300
_SOONEST_SAVE_ON_A_CARD = 30  # seconds. There, saving can take longer than an epoch


def finish_run(folder: RunFolder, settings: Settings, data: RunData, start: Model | None) -> None:
    interruptions = Interruptions()
    try:
        with (
            interruptions.caught(),
            computing(settings.precision, settings.threads),
            own_random_state(settings.device),
            torch.enable_grad(),
        ):
            say(f"Run folder: {folder.path}")
            _finish(folder, settings, data, start, interruptions)
    except (KeyboardInterrupt, SystemExit, WriteError):
        word = shell_word(folder.path)
        say(
            f"Stopped. To go on: plainnet resume {word}"
            if word
            else "Stopped. To go on, give `plainnet resume` its folder."
        )
        raise


def _finish(
    folder: RunFolder, settings: Settings, data: RunData, start: Model | None, interruptions: Interruptions
) -> None:
    dataset, splits = data.dataset, data.splits
    provenance = Provenance(
        epochs_done=0,
        epochs_planned=settings.recipe.epochs,
        validation_images=pack_digests(dataset.signatures(splits.get("validation", np.arange(0)))),
        training_images=pack_digests(np.concatenate([dataset.signatures(splits["train"]), training_digests(start)])),
    )
    trainer = Trainer(settings, list(dataset.classes), data.train, data.validation, start)
    if start is not None:
        start.net.to("meta")  # its weights have been copied
    with interruptions.deferred():
        history = _train_epochs(folder, trainer, provenance, interruptions)
    temperature, model = trainer.calibrate(), _model_after(trainer, provenance, history)
    batch = next(trainer.batches.epoch(0)).pixels.cpu() if trainer.stepper.optimisers else None
    del trainer  # and with it the optimisers' memory
    folder.write_model(model)
    held = "test" if "test" in splits and settings.scores_test else "validation"
    split = "train" if is_copy_of(dataset, splits[held], splits["train"]) else held
    outcomes = score([model], dataset, split, splits[held], threads=settings.threads)
    shown = asdict(settings) | {"versions": None, "temperature": round(temperature, 4)}
    processes.first_only(write_report)(folder.report_file, model, outcomes, splits, shown, batch, settings.threads)
    folder.write_history(history, is_last=True)
    folder.write_result(Result(**outcomes.score(), temperature=temperature))


def _model_after(trainer: Trainer, provenance: Provenance, history: list[Epoch]) -> Model:
    return replace(trainer.model, provenance=replace(provenance, epochs_done=len(history), curves=curves(history)))


def _train_epochs(
    folder: RunFolder, trainer: Trainer, provenance: Provenance, interruptions: Interruptions
) -> list[Epoch]:
    epochs, steps, images = trainer.settings.recipe.epochs, len(trainer.batches), len(trainer.train.labels)
    history, partway = _restore(folder, trainer)
    modelled = folder.epochs_in_model()  # which is ahead if the checkpoint is from a backup
    saved = time.monotonic()
    saved_epochs = len(history)
    warned = False

    def advance(done: int) -> None:
        nonlocal saved, saved_epochs
        show(done)
        reasons = [interruptions.pending, time.monotonic() - saved > _SECONDS_BETWEEN_SAVES]
        must_stop, is_due = processes.total(torch.tensor(reasons)).tolist()  # so that all processes agree
        if must_stop or is_due:
            where = trainer.settle()
            if where.steps or saved_epochs < len(history):  # otherwise nothing has happened since the last save
                folder.write_checkpoint(trainer.state(), history, where)
                saved_epochs = len(history)
            saved = time.monotonic()
        if must_stop:
            interruptions.stop()

    with progress("Training", epochs * images, len(history) * images + partway.steps * images // steps) as show:
        for index in range(len(history), epochs):
            try:
                history.append(trainer.run_epoch(history, advance))
            except NotFiniteError as error:
                kept = f"{folder.path} keeps the state after epoch {saved_epochs}"
                kept = kept if saved_epochs else "No model was saved"
                raise NotFiniteError(
                    f"Training diverged in epoch {index + 1}: the loss or the weights became NaN or infinite. {kept}. "
                    f"Train again with a --learning-rate below {trainer.settings.recipe.learning_rate:g}."
                ) from error
            is_soon = trainer.device.type == "cuda" and time.monotonic() - saved < _SOONEST_SAVE_ON_A_CARD
            if not is_soon or len(history) == epochs:
                folder.write_checkpoint(trainer.state(), history, Partway())
                saved = time.monotonic()
                saved_epochs = len(history)
                if modelled < len(history) < epochs:  # the last epoch's model is saved once it is calibrated
                    folder.write_model(_model_after(trainer, provenance, history))
            folder.write_history(history)
            say(_epoch_line(history[-1], epochs))
            if not warned and len(history) >= max(3, min(_STEPS_BEFORE_A_LOSS_IS_FLAT / steps, epochs)):
                warned = _diagnose_flat_loss(trainer, history[-1])
    return history


def _restore(folder: RunFolder, trainer: Trainer) -> tuple[list[Epoch], Partway]:
    if (checkpoint := folder.read_checkpoint()) is None:
        return [], Partway()
    state, history, partway = checkpoint
    check_tensors(state, trainer.state(), folder.checkpoint_file, "the run's settings")
    if not 0 <= partway.steps <= len(trainer.batches):
        raise PlainnetError(f"{folder.checkpoint_file} is damaged: it stands at a step that the run does not have.")
    trainer.restore(state, partway)
    folder.write_history(history)
    say(f"Resuming after epoch {len(history)}" + (f" and {so_many(partway.steps, 'step')}" if partway.steps else ""))
    return history, partway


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

"""A run that trains only the last layer: one pass over the images, and then every fold's head from their features."""

import time

import numpy as np
import torch
from torch import Tensor

from plainnet.analysis.report.feature_map import MOST_IMAGES_ON_A_MAP
from plainnet.analysis.report.figures import spread
from plainnet.data.dataset import Sample
from plainnet.engine import accelerate
from plainnet.model import Model
from plainnet.model.familiarity import Familiarity
from plainnet.model.infer import Views, infer
from plainnet.nets.taps import Output
from plainnet.terminal import clock, progress, say
from plainnet.training.fitted import Fitted, first_model, in_model_units
from plainnet.training.interruptions import Interruptions
from plainnet.training.ridge import Ridge
from plainnet.training.run_folder import Epoch, RunFolder
from plainnet.training.setup import Setup


def fit_in_one_pass(setup: Setup, folder: RunFolder, interruptions: Interruptions) -> Fitted:
    started = clock()
    dataset = setup.dataset
    rows = setup.splits["train"]
    validation = setup.splits.get("validation", rows[:0])
    model = first_model(setup, [])
    with interruptions.deferred():
        features = _features(model, setup, np.concatenate([rows, validation]), folder, interruptions)
    shown = spread(len(rows), MOST_IMAGES_ON_A_MAP)
    on_the_map = rows[shown], features[shown]
    familiarity = Familiarity.of(features[: len(rows)], dataset.units[rows])

    targets = model.targets(dataset, rows)
    loss = model.task.Loss(targets, len(model.classes), setup.settings.recipe.balanced, torch.device("cpu"))
    ridge = Ridge(features[: len(rows)], model.net.describe(), targets, loss, dataset.units[rows], dataset.strata[rows])
    out_of_fold = None
    if setup.folds is not None:
        logits = torch.zeros(len(rows), len(model.classes))
        for fold in range(setup.folds.max() + 1):
            held_out = np.flatnonzero(setup.folds == fold)
            logits[held_out] = ridge.logits(ridge.fit(held_out), held_out)
        out_of_fold = model.task.activate(logits * loss.scale + loss.shift).numpy()
    head = model.net.head().cpu()
    ridge.write(coefficients := ridge.fit(), head)

    def figures(logits: Tensor, targets: Tensor) -> tuple[float, float]:
        return float(loss(logits, targets)), float(loss.summed_metric(logits, targets)) / len(targets)

    train_loss, train_metric = figures(ridge.logits(coefficients, np.arange(len(rows))), targets)
    validation_loss = validation_metric = None
    if len(validation):
        validation_loss, validation_metric = figures(
            head(features[len(rows) :]).detach(), model.targets(dataset, validation)
        )
    in_model_units(head, loss)
    head.to(setup.settings.config.device)
    epoch = Epoch(
        epoch=1,
        learning_rate=0.0,
        train_loss=train_loss,
        train_metric=train_metric,
        validation_loss=validation_loss,
        validation_metric=validation_metric,
        seconds=round(clock() - started, 2),
    )
    return Fitted(model, [epoch], out_of_fold=out_of_fold, familiarity=familiarity, features=on_the_map)


def _features(model: Model, setup: Setup, rows: np.ndarray, folder: RunFolder, interruptions: Interruptions) -> Tensor:
    """What the head takes, for each image. They are saved every few minutes, and before stopping for a signal."""
    config = setup.settings.config
    features = torch.empty(len(rows), model.net.head().in_features)
    done = 0
    if saved := folder.read_rows(folder.features_file, *features.shape):
        done = len(saved[0])
        features[:done] = saved[0]
        say(f"Resuming after {done:,} images")
    hidden = accelerate(Output(model.net, model.net.last_hidden()), config.precision, frozen=True)
    images = setup.dataset.select(rows[done:])
    saved_at = time.monotonic()

    def views(image: Sample) -> Views:
        return [(1.0, model.preprocessing.view(image))]

    with progress("Computing features", len(rows), done) as advance:
        for batch in infer(model, lambda inputs: hidden(inputs).flatten(1).cpu(), images, views, config):
            features[done : done + len(batch.rows)] = model.finite(batch.outputs)
            done += len(batch.rows)
            advance(len(batch.rows))
            must_stop, is_due = interruptions.poll(saved_at)
            if must_stop or is_due:
                folder.write_rows(folder.features_file, features[:done])
                saved_at = time.monotonic()
            if must_stop:
                interruptions.stop()
    return features

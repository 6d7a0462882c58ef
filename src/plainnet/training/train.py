"""Training, top to bottom: `train` sets a run up. `Trainer.fit` is its epochs, steps, validation and checkpoints."""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from plainnet import processes
from plainnet.analysis.scoring import run_models
from plainnet.arguments import type_checked
from plainnet.data.batches import Batch, Batches
from plainnet.data.findings import tell
from plainnet.data.sources import DataSource, locate, read_dataset
from plainnet.data.splits import splits_of_fold
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.files import user_path
from plainnet.model.familiarity import Familiarity
from plainnet.model.file import check_tensors
from plainnet.model.infer import infer
from plainnet.nets.taps import Output
from plainnet.runtime import advising_on_memory, computing, own_random_state, resolve, send
from plainnet.terminal import clock, progress, say, silenced, so_many
from plainnet.training.config import Config
from plainnet.training.fitted import Fitted, conclude, first_model, in_model_units, with_history
from plainnet.training.frozen_maps import FrozenMaps, last_frozen_pool
from plainnet.training.interruptions import Interruptions
from plainnet.training.layer_schedule import LayerSchedule, blocks_of
from plainnet.training.one_pass import fit_in_one_pass
from plainnet.training.optim import Optimisers, fit_head, rate_factor
from plainnet.training.progress import announce, say_epoch, warn_of_flat_loss
from plainnet.training.run_folder import Epoch, Partway, Progress, RunFolder, TrainedModel
from plainnet.training.setup import Setup, lasting_name, set_up, starting_point, with_weights_on_file

Images = dict[str, Sequence[np.ndarray]]
_SOONEST_SAVE_ON_A_CARD = 30  # seconds. There, saving can take longer than an epoch
_STEPS_BETWEEN_READINGS = 100  # of the loss on an accelerator, which has to wait for each
_IMAGES_TO_KNOW_THEIR_LIKE = 200
_STEPS_BEFORE_A_LOSS_IS_FLAT = 50


@Config.as_keywords
@type_checked()
def train(
    data: DataSource, *, out: str | os.PathLike[str] | None = None, quiet: bool = False, **options: Any
) -> TrainedModel:
    """Train a network on `data` and write the run folder `out`, as `plainnet train` does with the same options.

    Nothing is written until every image has been read.
    """
    config = Config.from_keywords(with_weights_on_file(options))
    located = locate(data)
    folder = None if out is None else RunFolder(user_path(out))
    with silenced(quiet), computing(config := resolved(config)):
        if folder is not None:
            folder.check_unused()
        start, recorded = starting_point(config)
        tell(dataset := read_dataset(located, config.reading()))
        setup = set_up(config, dataset, start, recorded)
        return start_run(setup, folder).trained_model(config.device)


def resolved(config: Config, explain: bool = True) -> Config:
    places = {
        "weights": lasting_name(config.weights),
        "split": lasting_name(config.split),
        "images": config.reading().images,
    }
    return replace(resolve(config, explain), **places)  # type: ignore[arg-type]


def start_run(setup: Setup, folder: RunFolder | None) -> RunFolder:
    """Train into `folder`, or else into a new one under runs/."""
    announce(setup)
    settings = setup.settings
    images = setup.load_images()
    if setup.start is None:
        measured = settings.preprocessing.fitted_to(images["train"], settings.recipe.standardise)
        setup = replace(setup, settings=replace(settings, preprocessing=measured))
    name = f"{Path(settings.data).name.partition('.')[0]}-{settings.config.arch}"
    folder = (folder or RunFolder(Path("runs") / name)).begin(setup, or_next=folder is None)
    with folder.locked():
        finish_run(setup, images, folder)
    return folder


def finish_run(setup: Setup, images: Images, folder: RunFolder) -> None:
    """All that is left of it."""
    settings = setup.settings
    interruptions = Interruptions()
    with interruptions.caught(folder.path), own_random_state(settings.config.device), torch.enable_grad():
        say(f"Run folder: {folder.path}")
        if settings.recipe.descends:
            fitted = descend(setup, images, folder, interruptions)
        else:
            fitted = fit_in_one_pass(setup, folder, interruptions)
        conclude(setup, fitted, folder)


def descend(setup: Setup, images: Images, folder: RunFolder, interruptions: Interruptions) -> Fitted:
    """Any folds, and then the model that is kept."""
    out_of_fold, temperature = (None, 1.0) if setup.folds is None else cross_validate(setup, folder, interruptions)
    trainer = Trainer(setup, images, folder, interruptions)
    if setup.start is not None:
        setup.start.net.to("meta")  # its weights have been copied
    trainer.fit()
    familiarity = trainer.familiarity()
    temperature = trainer.calibrate(otherwise=temperature)
    batch = next(trainer.batches.epoch(0)).pixels.cpu()
    return Fitted(trainer.model, trainer.history, temperature, out_of_fold, familiarity, batch=batch)


def cross_validate(setup: Setup, folder: RunFolder, interruptions: Interruptions) -> tuple[np.ndarray, float]:
    """Each fold is a run of its own. Returns the outputs for the images that they held out, and their temperature."""
    assert setup.folds is not None
    config = setup.settings.config
    outputs = torch.zeros(len(setup.folds), len(setup.dataset.classes))
    temperatures = []
    for fold in range(count := setup.folds.max() + 1):
        is_held = setup.folds == fold
        kept = folder.folds_folder / f"{fold + 1}.safetensors"
        if (done := folder.read_rows(kept, is_held.sum(), outputs.shape[1])) is None:
            say(f"Fold {fold + 1} of {count}")
            splits = splits_of_fold(setup.dataset, setup.splits, is_held, config.seed_of_the_split(), config.validation)
            own = replace(setup, splits=splits, folds=None)
            trainer = Trainer(own, own.load_images(), folder.fold(fold + 1), interruptions)
            trainer.fit()
            temperature = trainer.calibrate()
            found = run_models([trainer.model], own.dataset, "test", splits["test"], replace(config, precision="exact"))
            done = torch.from_numpy(found[0]), temperature
            folder.write_rows(kept, *done)
            folder.clear(trainer.folder.path)
            del trainer
        outputs[is_held] = done[0]
        temperatures.append(done[1])
    say("The final model, on all the images")
    return outputs.numpy(), statistics.geometric_mean(temperatures)


class Trainer:
    """Keeps the training and validation images, and nothing of the test images but their hashes."""

    totals: Tensor
    """The loss and the metric, summed over the epoch so far."""
    accelerated: nn.Module
    """The layers that a step runs."""

    def __init__(self, setup: Setup, images: Images, folder: RunFolder, interruptions: Interruptions) -> None:
        self.settings = settings = setup.settings
        self.config = config = settings.config
        self.recipe = recipe = settings.recipe
        self.device = torch.device(config.device)
        self.images = images
        self.folder = folder
        self.interruptions = interruptions

        self.model = first_model(setup, images["train"])
        self.task = self.model.task
        net = self.model.net
        for norm in net.layers(nn.BatchNorm2d).values():
            norm.momentum = recipe.norm_momentum
        self.frozen = nn.ModuleList(map(net.layer, recipe.frozen)).requires_grad_(False)

        rows = {name: setup.splits.get(name, np.arange(0)) for name in images}
        self.units = setup.dataset.units[rows["train"]]
        self.targets = {name: self.model.targets(setup.dataset, rows[name]) for name in images}
        self.loss = self.task.Loss(self.targets["train"], len(self.model.classes), recipe.balanced, self.device)
        self.batches = Batches(
            images["train"], settings.preprocessing, recipe.augmentation, recipe.batch_size, config.seed, self.device
        )
        batch_size = min(recipe.batch_size, len(images["train"]))
        self.optimisers = Optimisers(net, recipe, batch_size, config)
        self.history: list[Epoch] = []
        self.validation_logits: Tensor | None = None
        self.restore()
        self.layer_schedule = LayerSchedule(net, recipe.spans, recipe.epochs * len(self.batches))
        self.frozen_pool = pool = last_frozen_pool(net.describe(), recipe)
        self.frozen_maps = FrozenMaps(self.model, pool, self.batches, recipe, config) if pool else None
        self.choose_layers()
        self.images_per_pass = config.images_per_pass or batch_size

    def fit(self) -> None:
        """The remaining epochs."""
        epochs = self.recipe.epochs
        images = len(self.images["train"])
        warned = False
        done = len(self.history) * images + self.steps * images // len(self.batches)
        with self.interruptions.deferred(), progress("Training", epochs * images, done) as advance:
            while len(self.history) < epochs:
                try:
                    self.history.append(latest := self.run_epoch(advance))
                except NotFiniteError as error:
                    raise self.divergence() from error
                self.enter(Partway())
                is_soon = self.device.type == "cuda" and time.monotonic() - self.saved_at < _SOONEST_SAVE_ON_A_CARD
                if not is_soon or latest.epoch == epochs:
                    self.checkpoint(Partway())
                    if self.epochs_in_model < latest.epoch < epochs:  # the last is saved once it is calibrated
                        self.save_model()
                self.folder.write_history(self.history, self.task)
                say_epoch(latest, epochs, self.task.metric_format)
                guessing = self.loss.of_guessing(self.recipe.label_smoothing)
                has_had_time = latest.epoch >= max(3, min(_STEPS_BEFORE_A_LOSS_IS_FLAT / len(self.batches), epochs))
                if has_had_time and latest.train_loss > 0.99 * guessing and not warned:
                    warn_of_flat_loss(self.settings, latest.train_loss, guessing)
                    warned = True

    def run_epoch(self, advance: Callable[[int], None]) -> Epoch:
        """The next epoch, or the rest of it. `advance` is told of the images done."""
        recipe = self.recipe
        epoch = len(self.history)
        images = len(self.images["train"])
        steps = len(self.batches)
        first, last = recipe.images_for_head(images, len(self.model.classes))
        if not self.steps:
            self.enter(Partway())
        if recipe.first_head_penalty is not None and not epoch and not self.steps:
            self.fit_head(first, recipe.first_head_penalty)

        self.model.net.train()
        self.frozen.eval()
        for batch in self.batches.epoch(epoch, self.steps):
            self.seed(epoch, self.steps, processes.world().rank)  # for dropout
            if self.steps_done() and self.layer_schedule.changes_at(self.steps_done()):
                self.change_layers(batch)
            factor = rate_factor(recipe, self.steps_done(), recipe.epochs * steps, self.history)
            self.totals += self.step(batch, factor)
            self.steps += 1
            self.optimisers.flush_subnormals(self.steps_done())
            is_read = self.device.type == "cpu" or self.steps % _STEPS_BETWEEN_READINGS == 0
            if is_read and not self.totals.isfinite().all():
                raise NotFiniteError("the loss is NaN or infinite")
            advance(batch.whole)
            self.checkpoint_if_due()
        self.optimisers.tie_twins()

        if epoch + 1 == recipe.epochs:
            self.accelerated = self.model.net  # which frees the kernels' buffers
            self.frozen_maps = None
            if recipe.last_head_penalty is not None:
                self.fit_head(last, recipe.last_head_penalty)
        partway = self.settle()
        validation_loss, validation_metric = self.validate()
        last_factor = rate_factor(recipe, (epoch + 1) * steps - 1, recipe.epochs * steps, self.history)
        return Epoch(
            epoch=epoch + 1,
            learning_rate=recipe.learning_rate * last_factor,
            train_loss=partway.loss / images,
            train_metric=partway.metric / images,
            validation_loss=validation_loss,
            validation_metric=validation_metric,
            seconds=round(clock() - self.started, 2),
        )

    def steps_done(self) -> int:
        return len(self.history) * len(self.batches) + self.steps

    def choose_layers(self) -> None:
        """Those that the next step runs, and those that it trains."""
        net = self.model.net
        self.layer_schedule.freeze_finished(self.steps_done())
        waiting = blocks_of(net, self.layer_schedule.waiting(self.steps_done()))
        run = Output(net, net.describe()[-1].name, self.frozen_pool, waiting) if self.frozen_pool or waiting else net
        self.accelerated = processes.sharing_gradients(accelerate(run, self.config.precision))

    def change_layers(self, batch: Batch) -> None:
        """Before the step on `batch`, at which some join or finish."""
        inputs = self.model.inputs(batch.pixels[: self.images_per_pass])
        self.layer_schedule.join(self.steps_done(), inputs, self.config.precision)
        self.optimisers.tie_twins()
        self.choose_layers()

    def step(self, batch: Batch, factor: float) -> Tensor:
        """One update, at this share of the full rates. Returns the whole batch's summed loss and metric."""
        if batch.whole < self.config.processes:
            raise PlainnetError(f"A batch of {batch.whole} cannot be shared by {self.config.processes} processes.")
        at_once = min(len(batch.rows), self.images_per_pass)
        with advising_on_memory(f"Resume or train with --images-per-pass below {at_once}, or train a smaller network."):
            self.optimisers.scale_rates(factor, self.layer_schedule.tapers(self.steps_done()))
            if self.frozen_maps:
                inputs = self.frozen_maps(batch, len(self.history))
            else:
                inputs = self.model.inputs(batch.pixels, in_place=True)
            targets = send(self.targets["train"][batch.rows], self.device)
            return processes.all_reduce(self.update(inputs, targets, batch.whole))

    def update(self, inputs: Tensor, targets: Tensor, whole: int) -> Tensor:
        """On this process's shard of a batch of `whole` images, in as many passes as memory needs."""
        net = self.accelerated
        passes = math.ceil(len(targets) / self.images_per_pass)
        totals = torch.zeros(2, device=self.device)
        for index, (some, own) in enumerate(
            zip(inputs.tensor_split(passes), targets.tensor_split(passes), strict=True)
        ):
            with net.no_sync() if isinstance(net, DistributedDataParallel) and index < passes - 1 else nullcontext():
                logits = net(some)
                loss = self.loss(logits, own, self.recipe.label_smoothing)
                weight = len(own) * self.config.processes / whole  # the processes' gradients are averaged
                self.optimisers.scaler.scale(loss * weight).backward()
            totals += torch.stack([loss.detach() * len(own), self.loss.summed_metric(logits.detach(), own)])
        self.optimisers.step()
        if self.config.processes > 1:  # each has seen its own images, and a checkpoint holds only one's
            learning = (layer for layer in net.modules() if layer.training)
            processes.average([own for layer in learning for own in layer.buffers(recurse=False) if own.ndim])
        return totals

    def validate(self) -> tuple[float | None, float | None]:
        """The mean loss and metric, if there are validation images."""
        if not len(targets := self.targets["validation"]):
            return None, None
        parts = self.outputs(accelerate(self.model.net), self.images["validation"].__getitem__, range(len(targets)))
        self.validation_logits = logits = self.model.checked(torch.cat(list(parts)))
        pair = logits.to(self.device), targets.to(self.device)
        return float(self.loss(*pair)), float(self.loss.summed_metric(*pair)) / len(targets)

    def outputs(
        self, module: Callable[[Tensor], Tensor], view: Callable[[int], np.ndarray], rows: Sequence[int]
    ) -> Iterator[Tensor]:
        """For the views of these rows, a batch at a time."""
        exact = replace(self.config, precision="exact")
        for batch in infer(self.model, lambda x: module(x).cpu(), rows, lambda row: [(1.0, view(row))], exact):
            yield batch.outputs
            self.checkpoint_if_due()

    def features(self, images: int) -> tuple[Tensor, Tensor]:
        """So many of the training images, as rows, and what the head takes for each."""
        self.settle()
        self.seed(images)
        net = self.model.net
        rows = torch.randperm(len(self.images["train"]))[:images]
        hidden = accelerate(Output(net, net.last_hidden()), self.config.precision)

        def central_view(row: int) -> np.ndarray:
            return self.settings.preprocessing.view(self.images["train"][row])

        features = torch.empty(len(rows), net.head().in_features, device=self.device)
        done = 0
        for outputs in self.outputs(lambda x: hidden(x).flatten(1), central_view, rows.tolist()):
            features[done : done + len(outputs)] = outputs
            done += len(outputs)
        return rows, features

    def fit_head(self, images: int, penalty: float) -> None:
        """On so many training images."""
        rows, features = self.features(images)
        head = self.model.net.head()
        targets = self.targets["train"][rows].to(self.device)
        fit_head(head, features, lambda logits: self.loss(logits, targets), penalty)
        with torch.no_grad():
            for parameter in head.parameters():  # processes must not part by even a rounding
                parameter.copy_(processes.rank_zero_only(parameter.cpu)())

    def familiarity(self) -> Familiarity | None:
        if self.config.head != "pooled":
            return None
        rows, features = self.features(_IMAGES_TO_KNOW_THEIR_LIKE)
        return Familiarity.of(features, self.units[rows.numpy()])

    @torch.no_grad()
    def calibrate(self, otherwise: float = 1.0) -> float:
        """Finish the last layer: fold in a temperature, fitted on any validation images, and the loss's units."""
        if self.validation_logits is None:  # as when a run is resumed after its last epoch
            self.validate()
        logits = self.validation_logits
        temperature = otherwise if logits is None else self.loss.fit_temperature(logits, self.targets["validation"])
        for parameter in self.model.net.head().parameters():
            parameter.div_(temperature)
        in_model_units(self.model.net.head(), self.loss)
        return temperature

    def seed(self, *place: int) -> None:
        """So that a run can be entered at any step."""
        torch.manual_seed(np.random.SeedSequence([self.config.seed, *place]).generate_state(1)[0])

    def enter(self, partway: Partway) -> None:
        self.steps = partway.steps
        self.started = clock() - partway.seconds
        self.totals = torch.tensor([partway.loss, partway.metric], device=self.device)

    def settle(self) -> Partway:
        """Check that the state is fit to be saved, and say where in the epoch it stands."""
        state = self.state()
        if (
            not torch.stack([tensor.sum().to(self.device) for tensor in (self.totals, *state.values())])
            .isfinite()
            .all()
        ):
            raise NotFiniteError("the loss or a weight is NaN or infinite")
        loss, metric = self.totals.tolist()
        return Partway(self.steps, loss, metric, clock() - self.started)

    def state(self) -> dict[str, Tensor]:
        """All that changes as the run goes on. The schedule and the random numbers follow from the step."""
        net = self.model.net
        frozen = tuple(f"{path}." for name, path, _ in net.named_layers() if name in self.recipe.frozen)
        remembered = {name: table.get(key, blank) for name, table, key, blank in self.optimisers.entries()}
        return {name: tensor for name, tensor in net.state_dict().items() if not name.startswith(frozen)} | remembered

    def checkpoint(self, partway: Partway) -> None:
        self.folder.write_checkpoint(self.state(), Progress(self.history, partway))
        self.saved_at = time.monotonic()
        self.saved_epochs = len(self.history)

    def checkpoint_if_due(self) -> None:
        """Every few minutes, and before stopping for a signal. All processes must agree."""
        must_stop, is_due = self.interruptions.poll(self.saved_at)
        is_unsaved = (self.steps or self.saved_epochs < len(self.history)) and len(self.history) < self.recipe.epochs
        if (must_stop or is_due) and is_unsaved:
            self.checkpoint(self.settle())
        if must_stop:
            self.interruptions.stop()

    def restore(self) -> None:
        """From the run's checkpoint, if it has one."""
        partway = Partway()
        if checkpoint := self.folder.read_checkpoint():
            state, saved = checkpoint
            partway = saved.partway
            check_tensors(state, self.state(), self.folder.checkpoint_file, "the run's settings")
            if not 0 <= partway.steps <= len(self.batches):
                raise PlainnetError(f"{self.folder.checkpoint_file} is damaged: the run has no step {partway.steps}.")
            self.model.net.load_state_dict(state, strict=False)  # it leaves frozen layers out
            for name, table, key, _ in self.optimisers.entries():
                table[key] = state[name].to(self.device, torch.float32)
            self.history = saved.history
            self.folder.write_history(self.history, self.task)
            steps = f" and {so_many(partway.steps, 'step')}" if partway.steps else ""
            say(f"Resuming after epoch {len(self.history)}{steps}")
        self.enter(partway)
        self.saved_at = time.monotonic()
        self.saved_epochs = len(self.history)
        self.epochs_in_model = self.folder.epochs_in_model()  # which is ahead if the checkpoint is from a backup

    def save_model(self) -> None:
        """As it is so far."""
        head = self.model.net.head()
        as_trained = deepcopy(head.state_dict())
        in_model_units(head, self.loss)
        self.model.provenance = with_history(self.model, self.history)
        processes.rank_zero_only(self.model.write)(self.folder.model_file)
        head.load_state_dict(as_trained)

    def divergence(self) -> NotFiniteError:
        kept = f"{self.folder.path} keeps the state after epoch {self.saved_epochs}"
        return NotFiniteError(
            f"Training diverged in epoch {len(self.history) + 1}: the loss or the weights became NaN or infinite. "
            f"{kept if self.saved_epochs else 'No model was saved'}. "
            f"Train again with a --learning-rate below {self.recipe.learning_rate:g}."
        )

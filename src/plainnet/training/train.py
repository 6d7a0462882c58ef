"""Training, top to bottom: `train` sets a run up. `Trainer.fit` is its epochs, steps, validation and checkpoints."""

import inspect
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from plainnet import processes
from plainnet.analysis.report import write_report
from plainnet.analysis.scoring import score
from plainnet.arguments import type_checked
from plainnet.data.batches import Batch, Batches
from plainnet.data.findings import tell
from plainnet.data.known import name_classes
from plainnet.data.sources import DataSource, locate, read_dataset
from plainnet.data.splits import Split, is_copy_of, pack_digests, unpack_digests
from plainnet.engine import accelerate
from plainnet.engine.cuda.graphs import Graphed
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.files import user_path
from plainnet.model import Model
from plainnet.model.description import Provenance
from plainnet.model.file import check_tensors
from plainnet.model.infer import infer
from plainnet.nets.taps import Taps
from plainnet.runtime import advising_on_memory, computing, own_random_state, resolve, send
from plainnet.tasks import TASKS
from plainnet.terminal import clock, progress, say, silenced, so_many
from plainnet.training.config import Config
from plainnet.training.init import first_network
from plainnet.training.interruptions import Interruptions
from plainnet.training.optim import Optimisers, fit_head, rate_factor
from plainnet.training.progress import announce, say_epoch, warn_of_flat_loss
from plainnet.training.run_folder import Epoch, Partway, Progress, RunFolder, TrainedModel, named_columns
from plainnet.training.setup import Setup, lasting_name, set_up, starting_point
from plainnet.training.symmetry import Twins

Images = dict[str, Sequence[np.ndarray]]
_SECONDS_BETWEEN_SAVES = 300
_SOONEST_SAVE_ON_A_CARD = 30  # seconds. There, saving can take longer than an epoch
_STEPS_BETWEEN_READINGS = 100  # of the loss on an accelerator, which has to wait for each
_STEPS_BEFORE_A_LOSS_IS_FLAT = 50


@Config.as_keywords
@type_checked()
def train(
    data: DataSource, *, out: str | os.PathLike[str] | None = None, quiet: bool = False, **options: Any
) -> TrainedModel:
    """Train a network on `data` and write the run folder `out`, as `plainnet train` does with the same options.

    Nothing is written until every image has been read.
    """
    config = Config.from_keywords(options)
    located = locate(data)
    folder = None if out is None else RunFolder(user_path(out))
    with silenced(quiet), computing(config := resolved(config)):
        if folder is not None:
            folder.check_unused()
        start, split = starting_point(config)
        tell(dataset := read_dataset(located, config.reading()))
        setup = set_up(config, dataset, start, split)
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
        fitted = settings.preprocessing.fitted_to(images["train"], settings.recipe.standardise)
        setup = replace(setup, settings=replace(settings, preprocessing=fitted))
    name = f"{Path(settings.data).name.partition('.')[0]}-{settings.config.arch}"
    folder = (folder or RunFolder(Path("runs") / name)).begin(setup, or_next=folder is None)
    with folder.locked():
        finish_run(setup, images, folder)
    return folder


def finish_run(setup: Setup, images: Images, folder: RunFolder) -> None:
    """The remaining epochs, and then the run's one look at its test images."""
    settings = setup.settings
    splits = setup.splits
    interruptions = Interruptions()
    with interruptions.caught(folder.path), own_random_state(settings.config.device), torch.enable_grad():
        say(f"Run folder: {folder.path}")
        trainer = Trainer(setup, images, folder, interruptions)
        with interruptions.deferred():
            trainer.fit()
        temperature = trainer.calibrate()
        trainer.save_model()
        model = trainer.model
        history = trainer.history
        batch = next(trainer.batches.epoch(0)).pixels.cpu() if settings.recipe.descends else None
        del trainer  # and with it the optimisers' memory

        held = "test" if "test" in splits and settings.scores_test else "validation"
        split = "train" if is_copy_of(setup.dataset, splits[held], splits["train"]) else held
        exact = replace(settings.config, precision="exact")
        outcomes = score([model], setup.dataset, split, splits[held], exact)
        shown = asdict(settings) | {"versions": None, "temperature": round(temperature, 4)}
        processes.rank_zero_only(write_report)(folder.report_file, model, outcomes, splits, shown, exact, batch)
        folder.write_history(history, model.task, is_last=True)
        folder.write_result(replace(outcomes.score, temperature=temperature))


class Trainer:
    """Keeps the training and validation images, and nothing of the test images but their hashes."""

    totals: Tensor
    """The loss and the metric, summed over the epoch so far."""

    def __init__(self, setup: Setup, images: Images, folder: RunFolder, interruptions: Interruptions) -> None:
        self.settings = settings = setup.settings
        self.config = config = settings.config
        self.recipe = recipe = settings.recipe
        self.device = torch.device(config.device)
        self.images = images
        self.folder = folder
        self.interruptions = interruptions

        net = processes.rank_zero_only(first_network)(setup, images["train"]).to(self.device)
        for norm in net.layers(nn.BatchNorm2d).values():
            norm.momentum = recipe.norm_momentum
        self.frozen = nn.ModuleList(map(net.layer, recipe.frozen)).requires_grad_(False)
        self.task = TASKS[setup.dataset.task]
        classes, wnids = name_classes(setup.dataset.classes)
        self.model = Model(net=net, task=self.task, classes=classes, wnids=wnids, preprocessing=settings.preprocessing)
        self.split = Split.of(setup.dataset, setup.splits)
        self.inherited = ""
        if setup.start is not None:
            self.inherited = pack_digests(np.setdiff1d(setup.start.trained_on(), unpack_digests(self.split.train)))
            setup.start.net.to("meta")  # its weights have been copied

        rows = {name: setup.splits.get(name, np.arange(0)) for name in images}
        self.targets = {name: self.task.encode(setup.dataset, rows[name], self.model.indices) for name in images}
        self.loss = self.task.Loss(self.targets["train"], len(classes), recipe.balanced, self.device)
        self.batches = Batches(
            images["train"], settings.preprocessing, recipe.augmentation, recipe.batch_size, config.seed, self.device
        )
        batch_size = min(recipe.batch_size, len(images["train"]))
        self.optimisers = Optimisers(net, recipe, batch_size, config)
        self.history: list[Epoch] = []
        self.validation_logits: Tensor | None = None
        self.restore()
        self.twins = Twins(net) if recipe.symmetric else None
        self.accelerated = _in_every_process(accelerate(net, config.precision)) if recipe.descends else net

        # A graph keeps its memory, so as much again must be free for a batch of another size, or for validation.
        self.images_per_pass = config.images_per_pass or batch_size
        suits_graph = config.processes == 1 and 2 * batch_size <= self.images_per_pass
        self.graph = None
        if self.device.type == "cuda" and suits_graph and not self.optimisers.scaler.is_enabled():
            self.optimisers.keep_rates_on(self.device)
            self.graph = Graphed(self.optimisers.capturable)

    def fit(self) -> None:
        """The remaining epochs."""
        epochs = self.recipe.epochs
        images = len(self.images["train"])
        warned = False
        done = len(self.history) * images + self.steps * images // len(self.batches)
        with progress("Training", epochs * images, done) as advance:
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
        for batch in self.batches.epoch(epoch, self.steps) if recipe.descends else ():
            self.seed(epoch, self.steps, processes.world().rank)  # for dropout
            factor = rate_factor(recipe, epoch * steps + self.steps, recipe.epochs * steps, self.history)
            self.totals += self.step(batch, factor)
            self.steps += 1
            is_read = self.device.type == "cpu" or self.steps % _STEPS_BETWEEN_READINGS == 0
            if is_read and not self.totals.isfinite().all():
                raise NotFiniteError("the loss is NaN or infinite")
            advance(batch.whole)
            self.checkpoint_if_due()
        if self.twins:
            self.twins.tie()

        if epoch + 1 == recipe.epochs:
            self.accelerated = self.model.net  # which frees the kernels' buffers
            self.graph = None
            if recipe.last_head_penalty is not None:
                fitted = self.fit_head(last, recipe.last_head_penalty, None if recipe.descends else advance)
                self.totals = self.totals if recipe.descends else fitted * images / last
        partway = self.settle()
        validation_loss, validation_metric = self.validate()
        last_factor = rate_factor(recipe, (epoch + 1) * steps - 1, recipe.epochs * steps, self.history)
        return Epoch(
            epoch=epoch + 1,
            learning_rate=recipe.learning_rate * last_factor * recipe.descends,
            train_loss=partway.loss / images,
            train_metric=partway.metric / images,
            validation_loss=validation_loss,
            validation_metric=validation_metric,
            seconds=round(clock() - self.started, 2),
        )

    def step(self, batch: Batch, factor: float) -> Tensor:
        """One update, at this share of the full rates. Returns the whole batch's summed loss and metric."""
        if batch.whole < self.config.processes:
            raise PlainnetError(f"A batch of {batch.whole} cannot be shared by {self.config.processes} processes.")
        at_once = min(len(batch.rows), self.images_per_pass)
        with advising_on_memory(f"Resume or train with --images-per-pass below {at_once}, or train a smaller network."):
            self.optimisers.scale_rates(factor)
            inputs = self.model.inputs(batch.pixels, in_place=True)
            targets = send(self.targets["train"][batch.rows], self.device)
            if self.graph:
                return self.graph(partial(self.update, whole=batch.whole), inputs, targets)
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
            totals += self.summed(loss, logits, own)
        if self.twins:
            self.twins.share_gradients()
        self.optimisers.step()
        return totals

    def summed(self, mean_loss: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss and the metric, both summed over the images, so that batches add up."""
        return torch.stack([mean_loss.detach() * len(targets), self.task.summed_metric(logits.detach(), targets)])

    def validate(self) -> tuple[float | None, float | None]:
        """The mean loss and metric, if there are validation images."""
        if not len(targets := self.targets["validation"]):
            return None, None
        parts = self.outputs(accelerate(self.model.net), self.images["validation"].__getitem__, range(len(targets)))
        self.validation_logits = logits = self.model.checked(torch.cat(list(parts)))
        loss = self.loss(logits.to(self.device), targets.to(self.device))
        return float(loss), float(self.task.summed_metric(logits, targets)) / len(targets)

    def outputs(
        self, module: Callable[[Tensor], Tensor], view: Callable[[int], np.ndarray], rows: Sequence[int]
    ) -> Iterator[Tensor]:
        """For the views of these rows, a batch at a time."""
        exact = replace(self.config, precision="exact")
        for batch in infer(self.model, lambda x: module(x).cpu(), rows, lambda row: [(1.0, view(row))], exact):
            yield batch.outputs
            self.checkpoint_if_due()

    def fit_head(self, images: int, penalty: float, advance: Callable[[int], None] | None = None) -> Tensor:
        """On so many training images. Returns their summed loss and metric."""
        self.settle()
        self.seed(images)
        head = self.model.net.head()
        rows = torch.randperm(len(self.images["train"]))[:images]
        last = list(self.model.net.layers(nn.Module))[-2]
        taps = accelerate(Taps(self.model.net, [last]), self.config.precision)

        def central_view(row: int) -> np.ndarray:
            return self.settings.preprocessing.view(self.images["train"][row])

        features = torch.empty(len(rows), head.in_features, device=self.device)
        done = 0
        for outputs in self.outputs(lambda x: taps(x)[last].flatten(1), central_view, rows.tolist()):
            features[done : done + len(outputs)] = outputs
            done += len(outputs)
            if advance:
                advance(len(outputs))
        targets = self.targets["train"][rows].to(self.device)
        fit_head(head, features, lambda logits: self.loss(logits, targets), penalty)
        with torch.no_grad():
            for parameter in head.parameters():  # processes must not part by even a rounding
                parameter.copy_(processes.rank_zero_only(parameter.cpu)())
            logits = head(features)
            return self.summed(self.loss(logits, targets), logits, targets)

    @torch.no_grad()
    def calibrate(self) -> float:
        """Fold a temperature, fitted on the validation images, into the last layer. Returns it."""
        if self.validation_logits is None:  # as when a run is resumed after its last epoch
            self.validate()
        logits = self.validation_logits
        temperature = 1.0 if logits is None else self.loss.fit_temperature(logits, self.targets["validation"])
        for parameter in self.model.net.head().parameters():
            parameter.div_(temperature)
        return temperature

    def seed(self, *place: int) -> None:
        """So that a run can be entered at any step."""
        torch.manual_seed(np.random.SeedSequence([self.config.seed, *place]).generate_state(1)[0])

    def enter(self, partway: Partway) -> None:
        self.steps = partway.steps
        self.started = clock() - partway.seconds
        self.totals = torch.tensor([partway.loss, partway.metric], device=self.device)

    def settle(self) -> Partway:
        """Make the state fit to be saved, and say where in the epoch it stands."""
        state = self.state()
        for name, tensor in state.items() if self.config.processes > 1 else ():
            if name.endswith(("running_mean", "running_var")):  # each process has seen its own images
                processes.all_reduce(tensor).div_(self.config.processes)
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
        reasons = [self.interruptions.pending, time.monotonic() - self.saved_at > _SECONDS_BETWEEN_SAVES]
        must_stop, is_due = processes.all_reduce(torch.tensor(reasons)).tolist()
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
        """Its curves leave out the clock, so that equal runs give equal files."""
        columns = named_columns(self.history, self.task)
        self.model.provenance = Provenance(
            epochs_done=len(self.history),
            epochs_planned=self.recipe.epochs,
            split=self.split,
            inherited=self.inherited,
            reading=replace(self.config.reading(), images=None),
            curves={name: values for name, values in columns.items() if name.startswith(("train_", "validation_"))},
        )
        processes.rank_zero_only(self.model.write)(self.folder.model_file)

    def divergence(self) -> NotFiniteError:
        kept = f"{self.folder.path} keeps the state after epoch {self.saved_epochs}"
        return NotFiniteError(
            f"Training diverged in epoch {len(self.history) + 1}: the loss or the weights became NaN or infinite. "
            f"{kept if self.saved_epochs else 'No model was saved'}. "
            f"Train again with a --learning-rate below {self.recipe.learning_rate:g}."
        )


def _in_every_process(net: nn.Module) -> nn.Module:
    """Each process keeps its own running statistics. The option for that has two names, by PyTorch's version."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return net if processes.world().size == 1 else DistributedDataParallel(net, **options)

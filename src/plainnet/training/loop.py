"""The one training loop. It is handed training and validation images, and never the test split."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from plainnet import processes
from plainnet.analysis.calibration import fit_temperature
from plainnet.data.batches import Batches
from plainnet.data.known import name_classes
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError
from plainnet.model import Model
from plainnet.model.model import checked_logits
from plainnet.model.stream import images_per_batch
from plainnet.nets.builder import Network, build
from plainnet.nets.options import vary
from plainnet.nets.taps import Taps
from plainnet.runtime import send
from plainnet.terminal import clock
from plainnet.training.head import fit_head
from plainnet.training.history import Epoch, Partway, rate_factor
from plainnet.training.initialisation import SAMPLE_PIXELS, initialise
from plainnet.training.loss import Loss, loss_and_hits
from plainnet.training.recipes import images_for_head
from plainnet.training.run_data import Labelled
from plainnet.training.settings import Settings
from plainnet.training.stepper import Stepper
from plainnet.training.transfer import transfer

Advance = Callable[[int], None]
"""Told of the training images done, by all processes at once and only where the trainer's state can be saved."""


class Trainer:
    """Seeds PyTorch's global generator, so it belongs inside `own_random_state`."""

    def __init__(
        self, settings: Settings, classes: list[str], train: Labelled, validation: Labelled, start: Model | None = None
    ) -> None:
        self.settings, self.train, self.validation = settings, train, validation
        self.device, recipe, preprocessing = torch.device(settings.device), settings.recipe, settings.preprocessing
        self.batches = Batches(
            train.pixels, preprocessing, recipe.augmentation, recipe.batch_size, settings.seed, self.device
        )
        self.loss = Loss(train.labels, len(classes), recipe.balanced, self.device)

        torch.manual_seed(settings.seed)
        net, (names, wnids) = processes.first_only(self._first_network)(classes, start), name_classes(classes)
        for norm in net.layers(nn.BatchNorm2d).values():
            norm.momentum = recipe.norm_momentum
        self.frozen = nn.ModuleList(net.layer(name) for name in recipe.frozen).requires_grad_(False)
        self.model = Model(
            net=net.to(self.device),
            architecture=settings.architecture,
            options=settings.options,
            classes=names,
            wnids=wnids,
            preprocessing=preprocessing,
        )
        self.stepper = Stepper(self.model, self.loss, settings, len(train.labels))
        self.validation_logits: Tensor | None = None
        self._enter(Partway())

    def _first_network(self, classes: list[str], start: Model | None) -> Network:
        settings, preprocessing = self.settings, self.settings.preprocessing
        is_all_copied = start is not None and vary(settings.architecture, settings.options) == start.net.architecture
        with torch.device("meta" if is_all_copied else "cpu"):  # drawing VGG16's weights only to replace them is slow
            net = build(settings.architecture, len(classes), **settings.options.given())
        if is_all_copied:
            net.to_empty(device="cpu")
        else:
            sample = torch.randperm(len(self.train.pixels))[: max(2, SAMPLE_PIXELS // preprocessing.size**2)].tolist()
            pixels = preprocessing.pixels(self.train.pixels[row] for row in sample)
            initialise(net, settings.recipe.initialisation, preprocessing.normalise(pixels), settings.recipe.symmetric)
        if start is not None:
            transfer(start, net, classes, as_in_the_paper=settings.recipe_name == "paper")
        return net

    def _enter(self, partway: Partway) -> None:
        self._steps, self._started = partway.steps, clock() - partway.seconds
        self._totals = torch.tensor([partway.loss, partway.hits], device=self.device)

    def _seed(self, *place: int) -> None:
        """So that a run can be entered at any step."""
        torch.manual_seed(np.random.SeedSequence([self.settings.seed, *place]).generate_state(1)[0])

    def run_epoch(self, history: Sequence[Epoch], advance: Advance) -> Epoch:
        """The epoch that follows `history`, or the rest of it."""
        recipe, images, factor = self.settings.recipe, len(self.train.labels), 0.0
        first, last = images_for_head(recipe, images, len(self.model.classes))
        if not self._steps:
            self._enter(Partway())
        if recipe.first_head_penalty is not None and not history and not self._steps:
            self._fit_head(first, recipe.first_head_penalty, lambda _: advance(0))
        if descends := bool(self.stepper.optimisers):
            factor = self._descend(history, advance)
        if recipe.last_head_penalty is not None and len(history) + 1 == recipe.epochs:
            self.stepper.free_buffers()
            fitted = self._fit_head(last, recipe.last_head_penalty, lambda done: advance(0 if descends else done))
            self._totals = self._totals if descends else fitted * images / last

        partway = self.settle()
        validation_loss, validation_top1 = self._validate(advance)
        self._steps = 0
        return Epoch(
            epoch=len(history) + 1,
            learning_rate=recipe.learning_rate * factor,
            train_loss=partway.loss / images,
            train_top1=partway.hits / images,
            validation_loss=validation_loss,
            validation_top1=validation_top1,
            seconds=round(clock() - self._started, 2),
        )

    def _descend(self, history: Sequence[Epoch], advance: Advance) -> float:
        """Through the epoch's batches. Returns the last one's share of the full rates."""
        epoch, steps = len(history), len(self.batches)

        def factor(step: int) -> float:
            return rate_factor(self.settings.recipe, epoch * steps + step, self.settings.recipe.epochs * steps, history)

        self.model.net.train()
        self.frozen.eval()
        for pixels, rows, whole in self.batches.epoch(epoch, self._steps):
            self._seed(epoch, self._steps, processes.team().rank)  # for dropout
            labels = send(self.train.labels[rows], self.device)
            self._totals += self.stepper.step(pixels, labels, whole, factor(self._steps))
            self._steps += 1
            # Reading the loss makes an accelerator wait, so there it is read only now and then.
            if (self.device.type == "cpu" or self._steps % 100 == 0) and not self._totals.isfinite().all():
                raise NotFiniteError("the loss is NaN or infinite")
            advance(whole)
        if self.stepper.twins:
            self.stepper.twins.tie()
        return factor(steps - 1)

    def _outputs(
        self, module: Callable[[Tensor], Tensor], view: Callable[[int], np.ndarray], rows: Tensor, advance: Advance
    ) -> Iterator[Tensor]:
        """For the views of these rows, a batch at a time."""
        size = self.settings.preprocessing.size

        def run(some: Tensor) -> Tensor:
            pixels = torch.from_numpy(np.stack([view(row) for row in some.tolist()]))
            with self.model.inference("exact", self.settings.threads):
                return module(self.model.inputs(pixels)).cpu()

        for outputs in processes.in_turns(run, rows.split(images_per_batch(size, size))):
            yield outputs
            advance(len(outputs))

    def _fit_head(self, images: int, penalty: float, advance: Advance) -> Tensor:
        """On so many training images. Returns their summed loss and the hits."""
        self.settle()
        self._seed(images)
        net, rows = self.model.net, torch.randperm(len(self.train.labels))[:images]
        last = list(net.layer_paths)[-2]
        taps = accelerate(Taps(net, [last]), self.settings.precision)
        features, done = torch.empty(len(rows), net.head().in_features, device=self.device), 0

        def central_view(row: int) -> np.ndarray:
            return self.settings.preprocessing.view(self.train.pixels[row])

        for outputs in self._outputs(lambda x: taps(x)[last].flatten(1), central_view, rows, advance):
            features[done : (done := done + len(outputs))] = outputs
        labels = self.train.labels[rows].to(self.device)
        fit_head(net.head(), features, lambda logits: self.loss(logits, labels), penalty)
        with torch.no_grad():
            for parameter in net.head().parameters():  # processes must not part by even a rounding
                parameter.copy_(processes.first_only(parameter.cpu)())
            logits = net.head()(features)
            return loss_and_hits(self.loss(logits, labels), logits, labels)

    def _validate(self, advance: Advance = lambda _: None) -> tuple[float | None, float | None]:
        if not len(labels := self.validation.labels):
            return None, None
        stored_view, rows = self.validation.pixels.__getitem__, torch.arange(len(labels))
        parts = self._outputs(accelerate(self.model.net), stored_view, rows, lambda _: advance(0))
        self.validation_logits = logits = checked_logits(torch.cat(list(parts)))
        loss = self.loss(logits.to(self.device), labels.to(self.device))
        return float(loss), int((logits.argmax(1) == labels).sum()) / len(labels)

    @torch.no_grad()
    def calibrate(self) -> float:
        """Fold a temperature, fitted on the validation images, into the last layer. Returns it."""
        if self.validation_logits is None:  # as when a run is resumed after its last epoch
            self._validate()
        logits, labels = self.validation_logits, self.validation.labels
        temperature = 1.0 if logits is None else fit_temperature(logits, labels, self.loss.offsets.cpu())
        for parameter in self.model.net.head().parameters():
            parameter.div_(temperature)
        return temperature

    def settle(self) -> Partway:
        """Make the state fit to be saved, and say where in the epoch it stands."""
        state = self.state()
        for name, tensor in state.items() if processes.team().size > 1 else ():
            if name.endswith(("running_mean", "running_var")):  # each process has seen its own images
                processes.total(tensor).div_(processes.team().size)
        sums = torch.stack([tensor.sum().to(self.device) for tensor in (self._totals, *state.values())])
        if not sums.isfinite().all():
            raise NotFiniteError("the loss or a weight is NaN or infinite")
        return Partway(self._steps, *self._totals.tolist(), clock() - self._started)  # type: ignore[call-arg]

    def state(self) -> dict[str, Tensor]:
        """All that changes as the run goes on. The schedule and the random numbers follow from the step."""
        remembered = {name: table.get(key, blank) for name, table, key, blank in self.stepper.entries()}
        net = self.model.net
        frozen = tuple(f"{net.layer_paths[name]}." for name in self.settings.recipe.frozen)
        return {name: tensor for name, tensor in net.state_dict().items() if not name.startswith(frozen)} | remembered

    def restore(self, tensors: dict[str, Tensor], partway: Partway) -> None:
        self.model.net.load_state_dict(
            {name: tensors.get(name, own) for name, own in self.model.net.state_dict().items()}
        )
        for name, table, key, _ in self.stepper.entries():
            table[key] = tensors[name].to(self.device, torch.float32)
        self._enter(partway)

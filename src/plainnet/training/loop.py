"""The one training loop. It is handed training and validation images, and never the test split."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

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
from plainnet.training.head import fit_head
from plainnet.training.history import Epoch, rate_factor
from plainnet.training.initialisation import SAMPLE_PIXELS, initialise
from plainnet.training.loss import Loss
from plainnet.training.optimisers import blank_state, make_optimisers
from plainnet.training.recipes import images_for_head
from plainnet.training.settings import Settings
from plainnet.training.symmetry import Twins
from plainnet.training.transfer import transfer


class Labelled(NamedTuple):
    pixels: Sequence[np.ndarray]
    labels: Tensor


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
        net, (names, wnids) = self._first_network(classes, start), name_classes(classes)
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
        self.quick = accelerate(net, settings.precision)
        self.optimisers = make_optimisers(net, recipe, min(recipe.batch_size, len(train.labels)), settings.precision)
        self.full_rates = [(group, group["lr"]) for each in self.optimisers for group in each.param_groups]
        self.validation_logits: Tensor | None = None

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

    def run_epoch(self, history: Sequence[Epoch], advance: Callable[[int], None]) -> Epoch:
        """The epoch that follows `history`."""
        started, recipe, factor = time.perf_counter(), self.settings.recipe, 0.0
        torch.manual_seed(
            np.random.SeedSequence([self.settings.seed, len(history)]).generate_state(1)[0]
        )  # for dropout
        first, last = images_for_head(recipe, len(self.train.labels), len(self.model.classes))
        if recipe.first_head_penalty is not None and not history:
            self._fit_head(first, recipe.first_head_penalty, lambda _: None)
        if self.optimisers:
            totals, factor = self._descend(history, advance)
        if recipe.last_head_penalty is not None and len(history) + 1 == recipe.epochs:
            fitted = self._fit_head(last, recipe.last_head_penalty, (lambda _: None) if self.optimisers else advance)
            totals = totals if self.optimisers else fitted * len(self.train.labels) / last
        if not all(tensor.sum().isfinite() for tensor in (totals, *self.state().values())):
            raise NotFiniteError("the loss or a weight is NaN or infinite")

        train_loss, train_top1 = (total / len(self.train.labels) for total in totals.tolist())
        validation_loss, validation_top1 = self._validate()
        return Epoch(
            epoch=len(history) + 1,
            learning_rate=recipe.learning_rate * factor,
            train_loss=train_loss,
            train_top1=train_top1,
            validation_loss=validation_loss,
            validation_top1=validation_top1,
            seconds=round(time.perf_counter() - started, 2),
        )

    def _fit_head(self, images: int, penalty: float, advance: Callable[[int], None]) -> Tensor:
        """On the central views of so many training images. Returns their summed loss and the hits."""
        net, rows = self.model.net, torch.randperm(len(self.train.labels))[:images]
        last = list(net.layer_paths)[-2]
        taps = accelerate(Taps(net, [last]), self.settings.precision)
        features = torch.empty(len(rows), net.head().in_features, device=self.device)
        size = images_per_batch(self.settings.preprocessing.size, self.settings.preprocessing.size)
        with self.model.inference(self.settings.precision, self.settings.threads):
            for some_rows, target in zip(rows.split(size), features.split(size), strict=True):
                pixels = self.settings.preprocessing.pixels(self.train.pixels[row] for row in some_rows.tolist())
                target[:] = taps(self.model.inputs(pixels))[last].flatten(1)
                advance(len(some_rows))
        labels = self.train.labels[rows].to(self.device)
        fit_head(net.head(), features, lambda logits: self.loss(logits, labels), penalty)
        with torch.no_grad():
            logits = net.head()(features)
            return _totals(self.loss(logits, labels), logits, labels)

    def _descend(self, history: Sequence[Epoch], advance: Callable[[int], None]) -> tuple[Tensor, float]:
        """One pass over the batches. Returns the summed loss and the hits, and the last share of the full rates."""
        recipe, index = self.settings.recipe, len(history)
        self.quick.train()
        self.frozen.eval()
        totals, twins = torch.zeros(2, device=self.device), Twins(self.model.net) if recipe.symmetric else None
        for step, (pixels, rows, _) in enumerate(self.batches.epoch(index), start=index * len(self.batches)):
            factor = rate_factor(recipe, step, recipe.epochs * len(self.batches), history)
            for group, rate in self.full_rates:
                group["lr"] = rate * factor
            totals += self.find_gradients(pixels, self.train.labels[rows].to(self.device))
            if twins:
                twins.share_gradients()
            for optimiser in self.optimisers:
                optimiser.step()
                optimiser.zero_grad()
            # Reading the loss makes an accelerator wait, so there it is read only now and then.
            if (self.device.type == "cpu" or step % 50 == 0) and not totals.isfinite().all():
                raise NotFiniteError("the loss is NaN or infinite")
            advance(len(rows))
        if twins:
            twins.tie()
        return totals, factor

    def find_gradients(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Of the batch's mean loss, in as many passes as memory needs. Returns the summed loss and the hits."""
        totals, passes = torch.zeros(2, device=self.device), math.ceil(len(labels) / self.settings.images_per_pass)
        for some_pixels, some_labels in zip(pixels.tensor_split(passes), labels.tensor_split(passes), strict=True):
            logits = self.quick(self.model.inputs(some_pixels))
            loss = self.loss(logits, some_labels, self.settings.recipe.label_smoothing)
            (loss * (len(some_labels) / len(labels))).backward()
            totals += _totals(loss, logits, some_labels)
        return totals

    def _validate(self) -> tuple[float | None, float | None]:
        if not len(labels := self.validation.labels):
            return None, None
        size, net = self.settings.preprocessing.size, accelerate(self.model.net)
        with self.model.inference("exact", self.settings.threads):
            parts = torch.arange(len(labels)).split(images_per_batch(size, size))
            views = (np.stack([self.validation.pixels[row] for row in rows.tolist()]) for rows in parts)
            logits = torch.cat([checked_logits(net(self.model.inputs(torch.from_numpy(batch)))) for batch in views])
        self.validation_logits = logits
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

    def _optimiser_entries(self) -> Iterator[tuple[str, dict[str, Tensor], str, Tensor]]:
        """For each tensor that an optimiser keeps: its name in a checkpoint, its table and key, and its like."""
        names = {parameter: name for name, parameter in self.model.net.named_parameters()}
        for optimiser in self.optimisers:
            for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
                for key, blank in blank_state(optimiser, weight).items():
                    yield f"{key}.{names[weight]}", optimiser.state[weight], key, blank

    def state(self) -> dict[str, Tensor]:
        """All that changes as the run goes on. The schedule and the random numbers follow from the history."""
        remembered = {name: table.get(key, blank) for name, table, key, blank in self._optimiser_entries()}
        net = self.model.net
        frozen = tuple(f"{net.layer_paths[name]}." for name in self.settings.recipe.frozen)
        return {name: tensor for name, tensor in net.state_dict().items() if not name.startswith(frozen)} | remembered

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.model.net.load_state_dict(
            {name: tensors.get(name, own) for name, own in self.model.net.state_dict().items()}
        )
        for name, table, key, _ in self._optimiser_entries():
            table[key] = tensors[name].to(self.device, torch.float32)


def _totals(mean_loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([mean_loss.detach() * len(labels), (logits.argmax(1) == labels).sum()])

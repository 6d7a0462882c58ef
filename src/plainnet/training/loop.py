"""The one training loop. It is handed training and validation images, and never the test split."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.analysis.calibration import fit_temperature
from plainnet.data.augmentation import batch_count, epoch_batches
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError
from plainnet.model import Model
from plainnet.nets.builder import build
from plainnet.training.initialisation import WHITENING_IMAGES, initialise_whitened
from plainnet.training.optimisers import make_optimisers
from plainnet.training.settings import Settings


class Labelled(NamedTuple):
    pixels: Tensor
    """uint8 (images, height, width, 3)."""
    labels: Tensor


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """A row of the history. Training figures are on the augmented batches, as they were met."""

    epoch: int
    train_loss: float
    train_top1: float
    validation_loss: float | None
    validation_top1: float | None
    seconds: float


class Trainer:
    """Seeds PyTorch's global generator, so it belongs inside `torch.random.fork_rng`."""

    def __init__(self, settings: Settings, classes: list[str], train: Labelled, validation: Labelled) -> None:
        self.settings, self.train, self.validation = settings, train, validation
        self.device, recipe = torch.device(settings.device), settings.recipe
        self.steps_per_epoch = batch_count(len(train.labels), recipe.batch_size)

        torch.manual_seed(settings.seed)
        net = build(settings.architecture, len(classes))
        if recipe.initialisation == "whitened":
            sample = train.pixels[torch.randperm(len(train.pixels))[:WHITENING_IMAGES]]
            initialise_whitened(net, settings.preprocessing.normalise(sample))
        for layer in net.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = recipe.norm_momentum
        self.model = Model(
            net=net.to(self.device),
            architecture=settings.architecture,
            classes=classes,
            preprocessing=settings.preprocessing,
        )
        self.quick = accelerate(net, settings.precision)
        batch_size = min(recipe.batch_size, len(train.labels))
        self.optimisers = make_optimisers(net, recipe, batch_size, settings.precision)
        self.initial_rates = [(group, group["lr"]) for each in self.optimisers for group in each.param_groups]

    def run_epoch(self, index: int, advance: Callable[[int], None]) -> Epoch:
        started, recipe, seed = time.perf_counter(), self.settings.recipe, self.settings.seed
        torch.manual_seed(np.random.SeedSequence([seed, index]).generate_state(1)[0])
        self.quick.train()
        loss_sum, correct = torch.zeros(2, device=self.device)
        batches = epoch_batches(*self.train, recipe.augmentation, recipe.batch_size, seed, index)
        for step, (pixels, labels) in enumerate(batches, start=index * self.steps_per_epoch):
            for group, rate in self.initial_rates:
                group["lr"] = rate * recipe.rate_factor(step / (recipe.epochs * self.steps_per_epoch))
            labels = labels.to(self.device)
            logits = self.quick(self.settings.preprocessing.normalise(pixels.to(self.device)))
            loss = F.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)
            loss.backward()
            for optimiser in self.optimisers:
                optimiser.step()
                optimiser.zero_grad()

            loss_sum = loss_sum + loss.detach() * len(labels)
            correct = correct + (logits.argmax(1) == labels).sum()
            # Reading the loss makes an accelerator wait, so there it is read only now and then.
            if (self.device.type == "cpu" or step % 50 == 0) and not loss_sum.isfinite():
                raise NotFiniteError("the loss is NaN or infinite")
            advance(1)
        if not all(tensor.isfinite().all() for tensor in (loss_sum, *self.state().values())):
            raise NotFiniteError("the loss or a weight is NaN or infinite")

        validation_loss, validation_top1 = self._validate()
        return Epoch(
            epoch=index + 1,
            train_loss=float(loss_sum) / len(self.train.labels),
            train_top1=float(correct) / len(self.train.labels),
            validation_loss=validation_loss,
            validation_top1=validation_top1,
            seconds=round(time.perf_counter() - started, 2),
        )

    def _validation_logits(self) -> Tensor:
        return torch.cat(list(self.model.logits(list(self.validation.pixels.numpy()), threads=self.settings.threads)))

    def _validate(self) -> tuple[float | None, float | None]:
        if not len(labels := self.validation.labels):
            return None, None
        logits = self._validation_logits()
        return float(F.cross_entropy(logits, labels)), int((logits.argmax(1) == labels).sum()) / len(labels)

    @torch.no_grad()
    def calibrate(self) -> float:
        """Fold a temperature, fitted on the validation images, into the last layer. Returns it."""
        labels = self.validation.labels
        temperature = fit_temperature(self._validation_logits(), labels) if len(labels) else 1.0
        for parameter in self.model.net.classifier.parameters():
            parameter.div_(temperature)
        return temperature

    def _velocities(self) -> dict[str, tuple[dict[str, Tensor], Tensor]]:
        """For each trained parameter, by a name for its momentum: the optimiser's state for it, and itself."""
        names = {parameter: name for name, parameter in self.model.net.named_parameters()}
        return {
            f"momentum.{names[parameter]}": (optimiser.state[parameter], parameter)
            for optimiser in self.optimisers
            for group in optimiser.param_groups
            for parameter in group["params"]
        }

    def state(self) -> dict[str, Tensor]:
        """All that changes as the run goes on. The schedule and the random numbers follow from the epoch."""
        momenta = {name: state.get("momentum_buffer", weight) for name, (state, weight) in self._velocities().items()}
        return self.model.net.state_dict() | momenta

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.model.net.load_state_dict({name: tensors[name] for name in self.model.net.state_dict()})
        for name, (state, weight) in self._velocities().items():
            state["momentum_buffer"] = tensors[name].to(weight)

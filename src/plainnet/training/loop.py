"""The one training loop. It is handed training and validation images, and never the test split."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.analysis.calibration import fit_temperature
from plainnet.data.augmentation import Batches
from plainnet.data.preprocessing import Pixels
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError
from plainnet.model import Model
from plainnet.model.model import checked_logits, images_per_batch
from plainnet.nets.builder import build
from plainnet.training.history import Epoch, rate_factor
from plainnet.training.initialisation import SAMPLE_PIXELS, initialise
from plainnet.training.optimisers import blank_state, make_optimisers
from plainnet.training.settings import Settings
from plainnet.training.transfer import transfer


class Labelled(NamedTuple):
    pixels: Pixels
    labels: Tensor


class Trainer:
    """Seeds PyTorch's global generator, so it belongs inside `own_random_state`."""

    def __init__(
        self, settings: Settings, classes: list[str], train: Labelled, validation: Labelled, start: Model | None = None
    ) -> None:
        self.settings, self.train, self.validation = settings, train, validation
        self.device, recipe, preprocessing = torch.device(settings.device), settings.recipe, settings.preprocessing
        self.batches = Batches(train.pixels, preprocessing, recipe.augmentation, recipe.batch_size, settings.seed)

        torch.manual_seed(settings.seed)
        net = build(settings.architecture, len(classes), **settings.options.given())
        sample = torch.randperm(len(train.pixels))[: max(2, SAMPLE_PIXELS // preprocessing.size**2)]
        pixels = preprocessing.pixels([np.asarray(train.pixels[row]) for row in sample.tolist()])
        initialise(net, recipe.initialisation, preprocessing.normalise(pixels))
        if start is not None:
            transfer(start, net, classes, as_in_the_paper=settings.recipe_name == "paper")
        for norm in net.layers(nn.BatchNorm2d).values():
            norm.momentum = recipe.norm_momentum
        self.model = Model(
            net=net.to(self.device),
            architecture=settings.architecture,
            options=settings.options,
            classes=classes,
            preprocessing=preprocessing,
        )
        self.quick = accelerate(net, settings.precision)
        self.optimisers = make_optimisers(net, recipe, min(recipe.batch_size, len(train.labels)), settings.precision)
        self.full_rates = [(group, group["lr"]) for each in self.optimisers for group in each.param_groups]

    def run_epoch(self, history: Sequence[Epoch], advance: Callable[[int], None]) -> Epoch:
        """The epoch that follows `history`."""
        started, recipe, index = time.perf_counter(), self.settings.recipe, len(history)
        torch.manual_seed(np.random.SeedSequence([self.settings.seed, index]).generate_state(1)[0])  # for dropout
        self.quick.train()
        totals = torch.zeros(2, device=self.device)
        for step, (pixels, rows) in enumerate(self.batches.epoch(index), start=index * len(self.batches)):
            factor = rate_factor(recipe, step, recipe.epochs * len(self.batches), history)
            for group, rate in self.full_rates:
                group["lr"] = rate * factor
            totals += self.find_gradients(pixels, self.train.labels[rows].to(self.device))
            for optimiser in self.optimisers:
                optimiser.step()
                optimiser.zero_grad()
            # Reading the loss makes an accelerator wait, so there it is read only now and then.
            if (self.device.type == "cpu" or step % 50 == 0) and not totals.isfinite().all():
                raise NotFiniteError("the loss is NaN or infinite")
            advance(1)
        if not all(tensor.sum().isfinite() for tensor in (totals, *self.state().values())):
            raise NotFiniteError("the loss or a weight is NaN or infinite")

        train_loss, train_top1 = (total / len(self.train.labels) for total in totals.tolist())
        validation_loss, validation_top1 = self._validate()
        return Epoch(
            epoch=index + 1,
            learning_rate=recipe.learning_rate * factor,
            train_loss=train_loss,
            train_top1=train_top1,
            validation_loss=validation_loss,
            validation_top1=validation_top1,
            seconds=round(time.perf_counter() - started, 2),
        )

    def find_gradients(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Of the batch's mean loss, in as many passes as memory needs. Returns the summed loss and the hits."""
        totals, passes = torch.zeros(2, device=self.device), math.ceil(len(labels) / self.settings.images_per_pass)
        for some_pixels, some_labels in zip(pixels.tensor_split(passes), labels.tensor_split(passes), strict=True):
            logits = self.quick(self.model.inputs(some_pixels))
            loss = F.cross_entropy(logits, some_labels, label_smoothing=self.settings.recipe.label_smoothing)
            (loss * (len(some_labels) / len(labels))).backward()
            totals += torch.stack([loss.detach() * len(some_labels), (logits.argmax(1) == some_labels).sum()])
        return totals

    def _validation_logits(self) -> Tensor:
        pixels, size = torch.as_tensor(self.validation.pixels), self.settings.preprocessing.size
        with self.model.inference("exact", self.settings.threads) as net:
            return torch.cat(
                [checked_logits(net(self.model.inputs(b))) for b in pixels.split(images_per_batch(size, size))]
            )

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
        return self.model.net.state_dict() | remembered

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.model.net.load_state_dict({name: tensors[name] for name in self.model.net.state_dict()})
        for name, table, key, _ in self._optimiser_entries():
            table[key] = tensors[name].to(self.device, torch.float32)

"""One update of the weights from one batch, however many passes and processes the batch is spread over."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from plainnet import processes
from plainnet.engine import accelerate, cuda
from plainnet.engine.cuda.graphs import Graphed
from plainnet.errors import PlainnetError
from plainnet.model import Model
from plainnet.runtime import advising_on_memory
from plainnet.training.loss import Loss, loss_and_hits
from plainnet.training.optimisers import blank_state, make_optimisers
from plainnet.training.settings import Settings
from plainnet.training.symmetry import Twins


class Stepper:
    def __init__(self, model: Model, loss: Loss, settings: Settings, images: int) -> None:
        """`images` is the size of the training set."""
        self.model, self.loss, self.settings, self.images = model, loss, settings, images
        self.batch_size = min(settings.recipe.batch_size, images)
        self.optimisers = make_optimisers(model.net, settings.recipe, self.batch_size, settings.precision)
        self.groups = [group for each in self.optimisers for group in each.param_groups]
        self.full_rates = [group["lr"] for group in self.groups]
        device = torch.device(settings.device)
        is_in_sixteen_bits = device.type == cuda.DEVICE_TYPE and settings.precision == "fast"
        needs_scaling = is_in_sixteen_bits and cuda.sixteen_bit_type() is torch.float16
        self.scaler = torch.amp.GradScaler(cuda.DEVICE_TYPE, enabled=needs_scaling)
        for _, table, key, blank in self.entries() if needs_scaling else ():
            # Fused SGD would make its momentum uninitialised, and keep it so if the scaler skips the first step.
            table[key] = blank.to(settings.device).contiguous()
        # A graph keeps its memory, so as much again must be free for a batch of another size, or for validation.
        has_room = 2 * self.batch_size <= settings.images_per_pass
        self._graphed = None
        if device.type == "cuda" and has_room and processes.team().size == 1 and not needs_scaling:
            self._graphed = Graphed(lambda x, labels: self._update(x, labels, len(labels)), self._capturable)
            self._rates = torch.tensor([self.full_rates] * 2, device=device)  # full and current: a graph reads them
            for group, rate in zip(self.groups, self._rates[1], strict=True):
                group["lr"] = rate

    @cached_property
    def twins(self) -> Twins | None:
        """Read from the weights, so not before a checkpoint is restored."""
        return Twins(self.model.net) if self.settings.recipe.symmetric else None

    @cached_property
    def _quick(self) -> nn.Module:
        quick = accelerate(self.model.net, self.settings.precision)
        return quick if processes.team().size == 1 else _in_every_process(quick)

    def free_buffers(self) -> None:
        vars(self).pop("_quick", None)
        if self._graphed:
            self._graphed.forget()

    def step(self, pixels: Tensor, labels: Tensor, whole: int, rate_factor: float) -> Tensor:
        """On this process's share of a batch of `whole` images. Returns the whole batch's summed loss and hits."""
        if whole < processes.team().size:
            raise PlainnetError(f"A batch of {whole} cannot be shared by {processes.team().size} processes. Use fewer.")
        at_once = min(len(labels), self.settings.images_per_pass)
        with advising_on_memory(f"Resume or train with --images-per-pass below {at_once}, or train a smaller network."):
            x = self.model.preprocessing.normalise(pixels, in_place=True)
            if self._graphed:
                torch.mul(self._rates[0], rate_factor, out=self._rates[1])
                return self._graphed(x, labels)
            for group, rate in zip(self.groups, self.full_rates, strict=True):
                group["lr"] = rate * rate_factor
            return processes.total(self._update(x, labels, whole))

    def _update(self, x: Tensor, labels: Tensor, whole: int) -> Tensor:
        totals = self._find_gradients(x, labels, whole)
        if self.twins:
            self.twins.share_gradients()
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)  # before any clipping
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        return totals

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        """Adam refuses to be recorded without this flag, and warns if it runs unrecorded with it."""
        for group in self.groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group in self.groups:
                group["capturable"] = False

    def _find_gradients(self, x: Tensor, labels: Tensor, whole: int) -> Tensor:
        """Of the whole batch's mean loss, in as many passes as memory needs."""
        quick, passes = self._quick, math.ceil(len(labels) / self.settings.images_per_pass)
        totals = torch.zeros(2, device=labels.device)
        for index, (some, own) in enumerate(zip(x.tensor_split(passes), labels.tensor_split(passes), strict=True)):
            with (
                quick.no_sync() if isinstance(quick, DistributedDataParallel) and index < passes - 1 else nullcontext()
            ):
                logits = quick(some)
                loss = self.loss(logits, own, self.settings.recipe.label_smoothing)
                weight = len(own) * processes.team().size / whole  # the processes' gradients are averaged
                self.scaler.scale(loss * weight).backward()
            totals += loss_and_hits(loss, logits, own)
        return totals

    def entries(self) -> Iterator[tuple[str, dict[str, Tensor], str, Tensor]]:
        """For each tensor that an optimiser keeps: its name in a checkpoint, its table and key, and its first value."""
        names = {parameter: name for name, parameter in self.model.net.named_parameters()}
        for optimiser in self.optimisers:
            for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
                for key, blank in blank_state(optimiser, weight).items():
                    yield f"{key}.{names[weight]}", optimiser.state[weight], key, blank


def _in_every_process(net: nn.Module) -> DistributedDataParallel:
    """Each process keeps its own running statistics. The option for that has two names, by PyTorch's version."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(net, **options)

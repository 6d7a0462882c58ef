"""One update of the weights from one batch, however many passes and processes the batch is spread over."""

import inspect
import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from plainnet import processes
from plainnet.engine import accelerate, cuda
from plainnet.errors import PlainnetError
from plainnet.model import Model
from plainnet.nets.summary import summarise
from plainnet.runtime import advising_on_memory
from plainnet.training.loss import Loss, loss_and_hits
from plainnet.training.optimisers import blank_state, make_optimisers
from plainnet.training.settings import Settings
from plainnet.training.symmetry import Twins

_MULTIPLY_ADDS_THAT_REPAY_COMPILING = 5e15  # in one process's forward passes: over 300,000 images of VGG16


class Stepper:
    def __init__(self, model: Model, loss: Loss, settings: Settings, images: int) -> None:
        """`images` is the size of the training set."""
        self.model, self.loss, self.settings, self.images = model, loss, settings, images
        self.batch_size = min(settings.recipe.batch_size, images)
        self.optimisers = make_optimisers(model.net, settings.recipe, self.batch_size, settings.precision)
        self.full_rates = [(group, group["lr"]) for each in self.optimisers for group in each.param_groups]
        self.uses_autocast = torch.device(settings.device).type == cuda.DEVICE_TYPE and settings.precision == "fast"
        needs_scaling = self.uses_autocast and cuda.sixteen_bit_type() is torch.float16
        self.scaler = torch.amp.GradScaler(cuda.DEVICE_TYPE, enabled=needs_scaling)
        for _, table, key, blank in self.entries() if needs_scaling else ():
            # Fused SGD would make its momentum uninitialised, and keep it so if the scaler skips the first step.
            table[key] = blank.to(settings.device).contiguous()

    @cached_property
    def twins(self) -> Twins | None:
        """Read from the weights, so not before a checkpoint is restored."""
        return Twins(self.model.net) if self.settings.recipe.symmetric else None

    @cached_property
    def _quick(self) -> nn.Module:
        net, settings, team = self.model.net, self.settings, processes.team().size
        work = summarise(net.architecture, 1).multiply_adds * self.images * settings.recipe.epochs / team
        quick: nn.Module = accelerate(net, settings.precision)
        if self.uses_autocast and not self.scaler.is_enabled() and work > _MULTIPLY_ADDS_THAT_REPAY_COMPILING:
            quick = cuda.Compiled(net, graphs=team == 1 and self.batch_size <= settings.images_per_pass)
        return quick if team == 1 else _in_every_process(quick)

    def free_buffers(self) -> None:
        vars(self).pop("_quick", None)

    def step(self, pixels: Tensor, labels: Tensor, whole: int, rate_factor: float) -> Tensor:
        """On this process's share of a batch of `whole` images. Returns the whole batch's summed loss and hits."""
        if whole < processes.team().size:
            raise PlainnetError(f"A batch of {whole} cannot be shared by {processes.team().size} processes. Use fewer.")
        at_once = min(len(labels), self.settings.images_per_pass)
        with advising_on_memory(f"Resume or train with --images-per-pass below {at_once}, or train a smaller network."):
            totals = self._find_gradients(pixels, labels, whole)
            if self.twins:
                self.twins.share_gradients()
            for group, rate in self.full_rates:
                group["lr"] = rate * rate_factor
            for optimiser in self.optimisers:
                self.scaler.unscale_(optimiser)  # before any clipping
                self.scaler.step(optimiser)
                optimiser.zero_grad()
            self.scaler.update()
        return processes.total(totals)

    def _find_gradients(self, pixels: Tensor, labels: Tensor, whole: int) -> Tensor:
        """Of the whole batch's mean loss, in as many passes as memory needs."""
        quick, passes = self._quick, math.ceil(len(labels) / self.settings.images_per_pass)
        totals = torch.zeros(2, device=labels.device)
        for index, (some, own) in enumerate(zip(pixels.tensor_split(passes), labels.tensor_split(passes), strict=True)):
            with (
                quick.no_sync() if isinstance(quick, DistributedDataParallel) and index < passes - 1 else nullcontext()
            ):
                logits = quick(self.model.preprocessing.normalise(some, in_place=True))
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

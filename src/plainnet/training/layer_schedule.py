"""Not every layer needs every step.

*Late* layers are passed over for most of a run, and then join as the identity (Chen et al., Net2Net, 2016). The first
layers *finish early*, and from then on need no backward pass (Brock et al., FreezeOut, 2017).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from plainnet import processes
from plainnet.engine import accelerate
from plainnet.errors import PlainnetError
from plainnet.nets.architectures import Architecture
from plainnet.nets.network import Network
from plainnet.nets.taps import Taps

_JOIN = 0.93
_WHITENING_ENDS = 0.1  # only its shifts are trained
# The share of the shortest run that each of the first stages misses, and how much more for each layer before its last.
_MISSED_BY_STAGE = (0.6, 0.3)
_MISSED_BY_PLACE = 0.15
_SHORTEST_RUN = 4
SHORT_RUN = 8  # epochs


@dataclass(frozen=True)
class Span:
    """When a convolution and its batch norm train, as shares of the run."""

    start: float = 0.0
    end: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end <= 1:
            raise PlainnetError("a layer's span is out of range")


def spans_for(table: Architecture, epochs: float) -> dict[str, Span]:
    """A longer run keeps its first layers training for more of its length, and starts with more layers."""
    spans = {}
    for stage, missed in zip(table.stages, _MISSED_BY_STAGE, strict=False):
        for place, conv in enumerate(reversed(stage.convs)):
            share = (missed + place * _MISSED_BY_PLACE) * min(1, _SHORTEST_RUN / epochs)
            spans[conv.name] = Span(end=round(1 - share, 3))
    if can_whiten((first := table.convs[0]).filters, table.in_channels * first.kernel**2):
        spans[first.name] = Span(end=_WHITENING_ENDS)

    # From this stage on, each starts with one layer, not two. Only a short run can spare any of a shallow network's.
    first_thin = min(4, len(table.stages)) if epochs < SHORT_RUN else 5
    for number, stage in enumerate(table.stages if table.activation == "relu" else (), 1):  # ReLU twice is ReLU
        for before, conv in pairwise(stage.convs if number >= first_thin else stage.convs[1:]):
            if conv.filters == before.filters and conv.groups == 1 and not conv.lrn:
                spans[conv.name] = Span(start=_JOIN)
    return {conv.name: spans[conv.name] for conv in table.convs if conv.name in spans}


def rate_gain(epochs: float) -> float:
    """The few layers of a short run can take longer steps."""
    return math.sqrt(max(1, SHORT_RUN / max(epochs, _SHORTEST_RUN)))


def can_whiten(filters: int, inputs: int) -> bool:
    """Whether a first layer has a filter for each component of a patch, and one for its negative."""
    return filters >= 2 * inputs


def blocks_of(net: Network, convs: Iterable[str]) -> dict[str, nn.Module]:
    """These convolutions, with the batch norm and the ReLU of each."""
    names = {conv.replace("conv", kind) for conv in convs for kind in ("conv", "bn", "relu")}
    return {name: layer for name, layer in net.layers(nn.Module).items() if name in names}


class LayerSchedule:
    """All that it does follows from the step's number, so a run can be entered anywhere."""

    def __init__(self, net: Network, spans: dict[str, Span], steps: int) -> None:
        self.net = net
        self.steps = steps
        # Rounded outwards, so that every layer has a step in the shortest run.
        self.spans = {name: range(int(span.start * steps), math.ceil(span.end * steps)) for name, span in spans.items()}
        self.blocks = {name: nn.ModuleDict(blocks_of(net, [name])) for name in spans}

    def waiting(self, step: int) -> list[str]:
        return [name for name, span in self.spans.items() if step < span.start]

    def changes_at(self, step: int) -> bool:
        return any(step in (span.start, span.stop) for span in self.spans.values())

    def freeze_finished(self, step: int) -> None:
        """Their batch norm stays in training mode."""
        for name, span in self.spans.items():
            if step >= span.stop:
                self.blocks[name].requires_grad_(False)

    def tapers(self, step: int) -> dict[Tensor, float]:
        """What turns a rate that falls to zero with the run into one that does so with a parameter's span."""
        return {
            parameter: max(0, 1 - step / span.stop) / (1 - step / self.steps)
            for name, span in self.spans.items()
            for parameter in self.blocks[name].parameters()
        }

    @torch.no_grad()
    def join(self, step: int, inputs: Tensor, precision: str) -> None:
        """The layers whose turn it is are the identity, but for their batch norm. Make that undo itself on `inputs`."""
        waiting = self.waiting(step - 1) if step else []
        norms = {name: self.blocks[name]._modules.get(name.replace("conv", "bn")) for name in waiting}
        joining = {name: norm for name, norm in norms.items() if norm and self.spans[name].start == step}
        if not joining:
            return
        taps = Taps(self.net, joining, without=blocks_of(self.net, waiting))
        for name, maps in accelerate(taps, precision)(inputs).items():
            variance, mean = torch.var_mean(maps, (0, 2, 3), correction=0)
            processes.average([variance, mean])
            norm: Any = joining[name]
            norm.weight.copy_((variance + norm.eps).sqrt())
            norm.bias.copy_(mean)
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)

"""What each layer costs and sees, worked out from the table."""

import math
from dataclasses import dataclass

from plainnet.nets.architectures import Architecture, Conv
from plainnet.nets.layers import Layer, minimum_size, unroll

_BYTES = 4


@dataclass(frozen=True)
class LayerSummary:
    name: str
    kind: str
    shape: tuple[int, ...]
    parameters: int
    multiply_adds: int
    receptive_field: int
    """The side of the input square that one output depends on, padding included."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Figures are for one image, in float32."""

    size: int
    minimum_size: int
    layers: list[LayerSummary]
    parameters: int
    multiply_adds: int
    neurons: int
    """The outputs of the convolutions and dense layers."""
    parameter_bytes: int
    activation_bytes: int
    """The outputs of all layers."""


def _weights(layer: Layer) -> int:
    if isinstance(conv := layer.window, Conv):
        return conv.filters * layer.inputs // conv.groups * conv.kernel**2
    return layer.inputs * layer.shape[0] if layer.kind == "dense" else 0


def summarise(architecture: Architecture, classes: int) -> Summary:
    features, average, classifier = unroll(architecture, classes)
    rows, field, step = [], 1, 1  # step: input pixels between neighbouring outputs
    last_side, side = features[-1].shape[-1], average.shape[-1]
    for layer in (*features, average, *classifier):
        if layer.window is not None:
            field, step = field + (layer.window.kernel - 1) * step, step * layer.window.stride
        reach = 1 if layer in features else last_side
        if layer is average:  # the widest of its windows
            reach = max(math.ceil((i + 1) * last_side / side) - i * last_side // side for i in range(side))
        vectors = {"conv": 1, "dense": 1, "batch_norm": 2}.get(layer.kind, 0)  # biases, scales and shifts
        parameters, multiply_adds = (
            _weights(layer) + vectors * layer.shape[0],
            _weights(layer) * math.prod(layer.shape[1:]),
        )
        rows.append(
            LayerSummary(layer.name, layer.kind, layer.shape, parameters, multiply_adds, field + (reach - 1) * step)
        )
    parameters = sum(row.parameters for row in rows)
    return Summary(
        size=architecture.size,
        minimum_size=minimum_size(architecture),
        layers=rows,
        parameters=parameters,
        multiply_adds=sum(row.multiply_adds for row in rows),
        neurons=sum(math.prod(row.shape) for row in rows if row.multiply_adds),
        parameter_bytes=_BYTES * parameters,
        activation_bytes=_BYTES * sum(math.prod(row.shape) for row in rows),
    )

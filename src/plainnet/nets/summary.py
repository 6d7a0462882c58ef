"""What each layer costs and sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from plainnet.nets.layers import Layer, minimum_size, output_shapes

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
    given = layer.arguments
    if layer.type == "Conv2d":
        return given["out_channels"] * given["in_channels"] // given["groups"] * given["kernel_size"] ** 2
    return given["in_features"] * given["out_features"] if layer.type == "Linear" else 0


def summarise(layers: Sequence[Layer], size: int) -> Summary:
    rows = []
    field = step = 1  # step: input pixels between neighbouring outputs
    side = size  # of the last map before any averaging
    for layer, shape in zip(layers, output_shapes(layers, size), strict=True):
        span, stride, _ = layer.window()
        field += (span - 1) * step
        step *= stride
        reach = side if len(shape) == 1 else 1
        if layer.kind == "average":  # the widest of its windows
            reach = max(math.ceil((i + 1) * side / shape[1]) - i * side // shape[1] for i in range(shape[1]))
        elif len(shape) > 1:
            side = shape[1]
        vectors = 2 if layer.kind == "batch_norm" else layer.arguments.get("bias", 0)
        parameters = _weights(layer) + vectors * shape[0]
        multiply_adds = _weights(layer) * math.prod(shape[1:])
        rows.append(LayerSummary(layer.name, layer.kind, shape, parameters, multiply_adds, field + (reach - 1) * step))
    parameters = sum(row.parameters for row in rows)
    return Summary(
        size=size,
        minimum_size=minimum_size(layers),
        layers=rows,
        parameters=parameters,
        multiply_adds=sum(row.multiply_adds for row in rows),
        neurons=sum(math.prod(row.shape) for row in rows if row.multiply_adds),
        parameter_bytes=_BYTES * parameters,
        activation_bytes=_BYTES * sum(math.prod(row.shape) for row in rows),
    )

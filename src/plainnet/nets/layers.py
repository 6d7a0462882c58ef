"""Unroll an architecture's table into named layers, deriving every shape. This needs no PyTorch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from plainnet.errors import PlainnetError
from plainnet.nets.architectures import Architecture, Conv, Pool

MOST_CLASSES = 1_000_000


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    """conv, batch_norm, lrn, pool, average, dense, dropout, or an activation."""
    inputs: int
    """Channels or features."""
    shape: tuple[int, ...]
    """Of the output for one image: (channels, side, side) or (features,)."""
    window: Conv | Pool | None = None


def minimum_size(architecture: Architecture, last: str | None = None) -> int:
    """The smallest input that leaves a pixel in the last map, or in that of the layer named `last`."""
    layers, side = list(_features(architecture)), 1
    for layer in layers[next((index for index, layer in enumerate(layers) if layer.name == last), -1) :: -1]:
        if (window := layer.window) is not None:
            side = max(1, (side - 1) * window.stride + window.kernel - 2 * window.padding)
    return side


def unroll(architecture: Architecture, classes: int) -> tuple[list[Layer], Layer, list[Layer]]:
    """The feature layers, the averaging of their last map, and the classifier's layers."""
    if architecture.size < (minimum := minimum_size(architecture)):
        raise PlainnetError(f"A size of {architecture.size} is too small for this network. Its minimum is {minimum}.")
    if not 1 <= classes <= MOST_CLASSES:
        raise PlainnetError(f"A network needs at least one class and at most {MOST_CLASSES:,}, not {classes:,}.")
    features = list(_features(architecture))
    channels, side, _ = features[-1].shape
    side = architecture.final_side or side
    average = Layer("avgpool", "average", channels, (channels, side, side))
    return features, average, list(_classifier(architecture, math.prod(average.shape), classes))


def _side_after(side: int, window: Conv | Pool) -> int:
    return (side + 2 * window.padding - window.kernel) // window.stride + 1


def _features(architecture: Architecture) -> Iterator[Layer]:
    channels, side = 3, architecture.size
    for stage in architecture.stages:
        for conv in stage.convs:
            if channels % conv.groups:
                raise PlainnetError(f"{conv.name} cannot divide {channels} channels between {conv.groups} groups.")
            side, number = _side_after(side, conv), conv.name.removeprefix("conv")
            yield Layer(conv.name, "conv", channels, (conv.filters, side, side), conv)
            channels = conv.filters
            activation = Layer(
                architecture.activation + number, architecture.activation, channels, (channels, side, side)
            )
            if architecture.batch_norm:
                yield replace(activation, name=f"bn{number}", kind="batch_norm")
            yield activation
            if conv.lrn:
                yield replace(activation, name=f"norm{number.removesuffix('_1')}", kind="lrn")
        side = _side_after(side, stage.pool)
        yield Layer(stage.pool_name, "pool", channels, (channels, side, side), stage.pool)


def _classifier(architecture: Architecture, features: int, classes: int) -> Iterator[Layer]:
    for number, size in enumerate(architecture.dense, start=6):  # both papers count five stages first
        if architecture.dropout_first:
            yield Layer(f"drop{number}", "dropout", features, (features,))
        yield Layer(f"fc{number}", "dense", features, (size,))
        yield Layer(f"{architecture.activation}{number}", architecture.activation, size, (size,))
        if not architecture.dropout_first:
            yield Layer(f"drop{number}", "dropout", size, (size,))
        features = size
    yield Layer(f"fc{6 + len(architecture.dense)}", "dense", features, (classes,))

"""A network as a list of named layers, which a table unrolls into and a model file holds. This needs no PyTorch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from plainnet.errors import PlainnetError
from plainnet.nets.architectures import LRN, Architecture

LARGEST_SIZE = 4096
MOST_CLASSES = 1_000_000
ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh", "sigmoid": "Sigmoid"}
_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0}
_INPUTS = ("in_channels", "in_features", "num_features")


class LayerType(NamedTuple):
    kind: str
    prefix: str
    """Of a layer's name."""
    defaults: dict[str, Any]


LAYER_TYPES = {
    "Conv2d": LayerType(
        "conv", "conv", {"in_channels": 1, "out_channels": 1, **_WINDOW, "dilation": 1, "groups": 1, "bias": True}
    ),
    "Linear": LayerType("dense", "fc", {"in_features": 1, "out_features": 1, "bias": True}),
    "BatchNorm1d": LayerType("batch_norm", "bn", {"num_features": 1, "eps": 1e-5}),
    "BatchNorm2d": LayerType("batch_norm", "bn", {"num_features": 1, "eps": 1e-5}),
    "LocalResponseNorm": LayerType("lrn", "norm", LRN),
    "MaxPool2d": LayerType("pool", "pool", {**_WINDOW, "ceil_mode": False}),
    "AvgPool2d": LayerType("pool", "pool", {**_WINDOW, "ceil_mode": False, "count_include_pad": True}),
    "AdaptiveAvgPool2d": LayerType("average", "avgpool", {"output_size": 1}),
    "StagePool": LayerType("stages", "pooled", {"stages": 3, "grid": 3}),
    "Dropout": LayerType("dropout", "drop", {"p": 0.5}),
    "Identity": LayerType("identity", "identity", {}),
    "LeakyReLU": LayerType("relu", "relu", {"negative_slope": 0.01}),
    **{name: LayerType(kind, kind, {}) for kind, name in ACTIVATIONS.items()},
}


@dataclass(frozen=True)
class Layer:
    name: str
    """As in the papers: conv3_2."""
    path: str
    """As in the state dict: features.12."""
    type: str
    """The class in `torch.nn`, or plainnet's StagePool."""
    arguments: dict[str, Any]

    @property
    def kind(self) -> str:
        """A layer that plainnet does not know is taken for an activation."""
        return LAYER_TYPES.get(self.type, LAYER_TYPES["ReLU"]).kind

    def window(self) -> tuple[int, int, int]:
        """How many pixels one output spans, the stride, and the padding."""
        kernel, stride, padding = (self.arguments.get(name, default) for name, default in _WINDOW.items())
        return self.arguments.get("dilation", 1) * (kernel - 1) + 1, stride, padding


def unroll(architecture: Architecture, classes: int) -> list[Layer]:
    if not 1 <= classes <= MOST_CLASSES:
        raise PlainnetError(f"A network needs at least one class and at most {MOST_CLASSES:,}, not {classes:,}.")
    layers = [_layer(f"features.{index}", *row) for index, row in enumerate(_features(architecture))]
    if architecture.head == "pooled":
        return with_pooled_head(layers, classes, architecture.size)
    channels, side, _ = output_shapes(layers, architecture.size)[-1]
    side = architecture.final_side or side
    layers.append(_layer("avgpool", "avgpool", "AdaptiveAvgPool2d", [side]))
    for index, row in enumerate(_classifier(architecture, channels * side**2, classes)):
        layers.append(_layer(f"classifier.{index}" if architecture.dense else "classifier", *row))
    check_layers(layers, architecture.size)
    return layers


def with_pooled_head(layers: Sequence[Layer], classes: int, size: int) -> list[Layer]:
    """In place of any head that they have."""
    layers = [layer for layer in layers if layer.path.startswith("features")]
    layers.append(_layer("avgpool", "pooled", "StagePool", []))
    layers.append(_layer("classifier", "fc", "Linear", [sum(pooled_blocks(layers)), classes]))
    check_layers(layers, size)
    return layers


def pooled_stages(layers: Sequence[Layer]) -> list[str]:
    """The layers whose maps a pooled head reads: pools, and then the last before it. None for another head."""
    place = next((index for index, layer in enumerate(layers) if layer.kind == "stages"), 0)
    if not place:
        return []
    pools = [layer.name for layer in layers[:place] if layer.kind == "pool" and layer.path.count(".") == 1]
    return [*pools[:-1], layers[place - 1].name][-layers[place].arguments["stages"] :]


def pooled_blocks(layers: Sequence[Layer]) -> list[int]:
    """The size of each block in a pooled head's output."""
    stages = pooled_stages(layers)
    channels = input_channels(layers)
    blocks = []
    for layer in layers:
        channels = layer.arguments.get("out_channels", channels)
        blocks += [channels] * 2 * (layer.name in stages)
        blocks += [channels * layer.arguments["grid"] ** 2] if layer.kind == "stages" else []
    return blocks


def _layer(path: str, name: str, type: str, values: list[Any]) -> Layer:
    """`values` are the first arguments."""
    defaults = LAYER_TYPES[type].defaults
    return Layer(name, path, type, defaults | dict(zip(defaults, values, strict=False)))


def _features(architecture: Architecture) -> Iterator[tuple[str, str, list[Any]]]:
    channels = architecture.in_channels
    for stage in architecture.stages:
        for conv in stage.convs:
            number = conv.name.removeprefix("conv")
            yield conv.name, "Conv2d", [channels, conv.filters, conv.kernel, conv.stride, conv.padding, 1, conv.groups]
            if architecture.batch_norm:
                yield f"bn{number}", "BatchNorm2d", [conv.filters]
            yield architecture.activation + number, ACTIVATIONS[architecture.activation], []
            if conv.lrn:
                yield f"norm{number.removesuffix('_1')}", "LocalResponseNorm", []
            channels = conv.filters
        pool = stage.pool
        yield stage.pool_name, "AvgPool2d" if pool.average else "MaxPool2d", [pool.kernel, pool.stride, pool.padding]


def _classifier(architecture: Architecture, features: int, classes: int) -> Iterator[tuple[str, str, list[Any]]]:
    for number, size in enumerate(architecture.dense, start=6):  # both papers count five stages first
        dropout = f"drop{number}", "Dropout", [architecture.dropout]
        dense = f"fc{number}", "Linear", [features, size]
        activation: Any = f"{architecture.activation}{number}", ACTIVATIONS[architecture.activation], []
        yield from (dropout, dense, activation) if architecture.dropout_first else (dense, activation, dropout)
        features = size
    yield f"fc{6 + len(architecture.dense)}", "Linear", [features, classes]


def input_channels(layers: Sequence[Layer]) -> int:
    return next((layer.arguments["in_channels"] for layer in layers if layer.type == "Conv2d"), 3)


def up_to(layers: list[Layer], last: str) -> list[Layer]:
    """All of them, if none is called `last`."""
    return next((layers[: index + 1] for index, layer in enumerate(layers) if layer.name == last), layers)


def minimum_size(layers: Sequence[Layer]) -> int:
    """The smallest input that leaves a pixel in the last map."""
    side = 1
    for layer in reversed(layers):
        span, stride, padding = layer.window()
        spare = stride - 1 if layer.arguments.get("ceil_mode") else 0
        side = max(1, (side - 1) * stride + span - 2 * padding - spare)
    return side


def output_shapes(layers: Sequence[Layer], size: int) -> list[tuple[int, ...]]:
    """For one image: (channels, side, side), or in the classifier (features,)."""
    if size < (minimum := minimum_size(layers)):
        raise PlainnetError(f"A size of {size} is too small for this network. Its minimum is {minimum}.")
    shapes: list[tuple[int, ...]] = [(input_channels(layers), size, size)]
    for layer in layers:
        if layer.path.startswith("classifier"):
            shapes.append((layer.arguments.get("out_features", math.prod(shapes[-1])),))
        elif layer.kind == "stages":
            shapes.append((sum(pooled_blocks(layers)),))
        else:
            side = layer.arguments.get("output_size") or _side_after(layer, shapes[-1][-1])
            shapes.append((layer.arguments.get("out_channels", shapes[-1][0]), side, side))
    return shapes[1:]


def _side_after(layer: Layer, side: int) -> int:
    span, stride, padding = layer.window()
    steps, left_over = divmod(side + 2 * padding - span, stride)
    has_partial_window = layer.arguments.get("ceil_mode") and left_over and (steps + 1) * stride < side + padding
    return steps + (2 if has_partial_window else 1)


def check_layers(layers: Sequence[Layer], size: int) -> None:
    """That each is of a known type and fits the one before, for images of this size."""
    for layer in layers:
        _check_layer(layer)
    if not layers or layers[-1].type != "Linear" or len({layer.name for layer in layers}) < len(layers):
        raise PlainnetError("The network must end in a Linear layer, and no two layers may have one name.")
    for layer, shape in zip(layers, [(input_channels(layers), size, size), *output_shapes(layers, size)], strict=False):
        given = math.prod(shape) if layer.path.startswith("classifier") else shape[0]
        taken = next((layer.arguments[name] for name in _INPUTS if name in layer.arguments), given)
        if taken != given:
            raise PlainnetError(f"{layer.name} takes {taken} inputs, but the layer before it gives {given}.")
        groups = layer.arguments.get("groups", 1)
        for channels in (given, layer.arguments.get("out_channels", given)):
            if channels % groups:
                raise PlainnetError(f"{layer.name} cannot divide {channels} channels between {groups} groups.")


def _check_layer(layer: Layer) -> None:
    if layer.type not in LAYER_TYPES or layer.arguments.keys() != LAYER_TYPES[layer.type].defaults.keys():
        raise PlainnetError(f"{layer.path} is a {layer.type}. plainnet can describe only: {', '.join(LAYER_TYPES)}.")
    is_for_maps = layer.type.endswith(("2d", "ResponseNorm"))
    is_misplaced = is_for_maps if layer.path.startswith("classifier") else layer.type in ("Linear", "BatchNorm1d")
    if is_misplaced or (layer.kind == "stages" and layer.path != "avgpool") or not layer.name.isidentifier():
        raise PlainnetError(f"{layer.path} cannot be a {layer.type} called {layer.name!r}.")
    for name, value in layer.arguments.items():
        default = LAYER_TYPES[layer.type].defaults[name]
        least = min(default, 1) if type(default) is int else 0
        most = 2**40 if name.endswith(("channels", "features")) else LARGEST_SIZE
        if type(value) not in (type(default), int) or not least <= value <= most:
            raise PlainnetError(f"{layer.name} cannot have {name}={value!r}.")
    if layer.kind == "pool" and 2 * layer.arguments["padding"] > layer.arguments["kernel_size"]:
        raise PlainnetError(f"{layer.name} is padded by more than half of its window.")

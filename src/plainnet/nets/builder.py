"""From an architecture's layers to a plain `torch.nn.Module`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.fx
from torch import Tensor, nn

from plainnet.arguments import type_checked
from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.architectures import LRN, Architecture, Conv, Pool
from plainnet.nets.layers import Layer, minimum_size, unroll
from plainnet.nets.options import Options, vary

Module = TypeVar("Module", bound=nn.Module)


class Network(nn.Module):
    """Convolutional `features`, averaged to a fixed side by `avgpool`, then the dense `classifier`."""

    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__()
        features, average, classifier = unroll(architecture, classes)
        self.features = nn.Sequential(*(_module(layer, architecture) for layer in features))
        self.avgpool = _module(average, architecture)
        dense = [_module(layer, architecture) for layer in classifier]
        self.classifier = nn.Sequential(*dense) if architecture.dense else dense[0]

        self.architecture, self.minimum_size = architecture, minimum_size(architecture)
        self.layer_paths = {layer.name: f"features.{index}" for index, layer in enumerate(features)}
        self.layer_paths[average.name] = "avgpool"
        for index, layer in enumerate(classifier):
            self.layer_paths[layer.name] = f"classifier.{index}" if architecture.dense else "classifier"
        if not architecture.batch_norm:
            _keep_the_signal_alive(self)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (batch, 3, height, width) to logits (batch, classes)."""
        _check_size(images, self.minimum_size)
        return self.classifier(self.avgpool(self.features(images)).flatten(1))

    def layer(self, name: str) -> nn.Module:
        """The layer that the papers call `name`, such as `conv3_2`, `relu3_2`, `norm1`, `pool5` or `fc7`."""
        check_choice("layer", name, self.layer_paths)
        return self.get_submodule(self.layer_paths[name])

    def layers(self, kind: type[Module]) -> dict[str, Module]:
        """The layers of one class, by name and in order."""
        return {name: layer for name in self.layer_paths if isinstance(layer := self.layer(name), kind)}

    def weighted_layers(self) -> dict[str, nn.Conv2d | nn.Linear]:
        """The convolutions and then the dense layers."""
        return {**self.layers(nn.Conv2d), **self.layers(nn.Linear)}

    def head(self) -> nn.Linear:
        """The layer that gives the logits."""
        return list(self.layers(nn.Linear).values())[-1]


def _module(layer: Layer, architecture: Architecture) -> nn.Module:
    if isinstance(conv := layer.window, Conv):
        return nn.Conv2d(layer.inputs, conv.filters, conv.kernel, conv.stride, conv.padding, groups=conv.groups)
    if isinstance(pool := layer.window, Pool):
        return nn.MaxPool2d(pool.kernel, pool.stride, pool.padding)
    makers: dict[str, Callable[[], nn.Module]] = {
        "batch_norm": lambda: nn.BatchNorm2d(layer.inputs),
        "relu": nn.ReLU,  # not in place, so a hook on the layer before keeps its values
        "tanh": nn.Tanh,
        "sigmoid": nn.Sigmoid,
        "lrn": lambda: nn.LocalResponseNorm(**LRN),
        "average": lambda: nn.AdaptiveAvgPool2d(layer.shape[-1]),
        "dropout": lambda: nn.Dropout(architecture.dropout),
        "dense": lambda: nn.Linear(layer.inputs, layer.shape[0]),
    }
    return makers[layer.kind]()


def _keep_the_signal_alive(net: Network) -> None:
    """He's initialisation. Under PyTorch's default, a deep network without batch norm starts with no signal left."""
    hidden: list[Any] = list(net.weighted_layers().values())[:-1]
    with torch.no_grad():
        for layer in hidden:
            if not layer.weight.is_meta:
                layer.weight.mul_((6 if net.architecture.activation == "relu" else 3) ** 0.5)  # from 1 / (3 fan-in)
                layer.bias.zero_()


@torch.fx.wrap
def _check_size(images: Tensor, minimum: int) -> None:
    if not torch.jit.is_tracing() and min(images.shape[-2], images.shape[-1]) < minimum:
        raise PlainnetError(f"The images are too small for this network. Its minimum is {minimum} pixels a side.")


@type_checked()
def build(name: str, classes: int | None = None, **options: Any) -> Network:
    """An untrained network, such as `build("vgg16_cifar", classes=10)` or `build("alexnet_2012", lrn=False)`.

    `classes` defaults to 10 for the CIFAR networks and 1,000 for the others. `options` are those of `Options`.
    """
    architecture = vary(name, Options.from_keywords(options))
    return Network(architecture, architecture.classes if classes is None else classes)

"""The plain `torch.nn.Module`. It may be edited, so all that is known of it is read from its layers."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from plainnet.arguments import type_checked
from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.layers import LAYER_TYPES, Layer, minimum_size, unroll
from plainnet.nets.options import Options, vary
from plainnet.nets.pooling import StagePool

_PARTS = ("features", "avgpool", "classifier")
_USUAL = {"padding_mode": "zeros", "dilation": 1, "return_indices": False, "divisor_override": None}
_USUAL |= {"affine": True, "track_running_stats": True}


class Network(nn.Module):
    """Convolutional `features`, averaged to a fixed side by `avgpool`, then the dense `classifier`.

    Under the pooled head, `avgpool` is a `StagePool`, which reads the last three stages of `features`.
    """

    def __init__(self, layers: Sequence[Layer], architecture: str, options: Options) -> None:
        """`architecture` and `options` only say where the layers came from."""
        super().__init__()
        self.architecture = architecture
        self.options = options
        self.first_names = [layer.name for layer in layers]
        self.features = nn.Sequential()
        self.avgpool = nn.Sequential()
        self.classifier = nn.Sequential()
        for layer in layers:
            *containers, key = layer.path.split(".")
            parent: nn.Module = self
            for container in containers:
                if container not in parent._modules:
                    parent.add_module(container, nn.Sequential())
                parent = parent.get_submodule(container)
            module = _class_of(layer.type)(**layer.arguments)
            module.layer_name = layer.name
            parent.add_module(key, module)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (batch, channels, height, width) to logits (batch, classes)."""
        if not torch.jit.is_scripting() and isinstance(self.avgpool, StagePool):
            return self.classifier(self.avgpool(*self._stages(images, self.avgpool.stages)))
        return self.classifier(self.avgpool(self.features(images)).flatten(1))

    def _stages(self, x: Tensor, count: int) -> list[Tensor]:
        pools = [end for end, layer in enumerate(self.features, 1) if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d)]
        maps = []
        for start, end in pairwise([0, *[*pools[:-1], len(self.features)][-count:]]):
            maps.append(x := self.features[start:end](x))
        return maps

    def __call__(self, images: Tensor) -> Tensor:
        try:
            return super().__call__(images)
        except RuntimeError as error:
            if images.ndim == 4 and min(images.shape[2:]) < (minimum := minimum_size(self.describe())):
                raise PlainnetError(f"The images are too small for this network. Its minimum is {minimum}.") from error
            raise

    def layer(self, name: str) -> nn.Module:
        """The layer that the papers call `name`, such as `conv3_2`, `relu3_2`, `norm1`, `pool5` or `fc7`."""
        layers = self.layers(nn.Module)
        check_choice("layer", name, layers)
        return layers[name]

    def layers[Module: nn.Module](self, kind: type[Module]) -> dict[str, Module]:
        """The layers of one class, by name and in order."""
        return {name: module for name, _, module in self.named_layers() if isinstance(module, kind)}

    def weighted_layers(self) -> dict[str, nn.Conv2d | nn.Linear]:
        return {**self.layers(nn.Conv2d), **self.layers(nn.Linear)}

    def head(self) -> nn.Linear:
        """The layer that gives the logits."""
        return list(self.layers(nn.Linear).values())[-1]

    def last_hidden(self) -> str:
        """The name of the layer whose output the head takes."""
        return self.named_layers()[-2][0]

    def named_layers(self) -> list[tuple[str, str, nn.Module]]:
        """The name, path and module of each layer, in the order that they run."""
        paths, modules = zip(*(leaf for part in _PARTS for leaf in _leaves(part, getattr(self, part))), strict=True)
        return list(zip(_names(modules, self.first_names), paths, modules, strict=True))

    def describe(self) -> list[Layer]:
        return [Layer(name, path, *type_and_arguments(module)) for name, path, module in self.named_layers()]


def _leaves(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if module.__class__ is nn.Sequential:
        for key, child in module._modules.items():
            yield from _leaves(f"{path}.{key}", child)
    else:
        yield path, module


def _names(modules: Sequence[nn.Module], first_names: list[str]) -> list[str]:
    """A layer keeps its name, and a replacement inherits it. A newcomer is numbered as the layer before it."""
    names = [getattr(module, "layer_name", "") for module in modules]
    if names == first_names:
        return names
    names = [name if name in first_names and name not in names[:index] else "" for index, name in enumerate(names)]
    types = [_class_name(module) for module in modules]
    prefixes = [LAYER_TYPES[type].prefix if type in LAYER_TYPES else type.lower() for type in types]
    before = [name if name in names else _split_name(name)[0] for name in first_names]
    now = [name or prefix for name, prefix in zip(names, prefixes, strict=True)]
    for old, new, count in SequenceMatcher(None, before, now, autojunk=False).get_matching_blocks():
        names[new : new + count] = first_names[old : old + count]
    for index in (index for index, name in enumerate(names) if not name):
        name = prefixes[index] + (_split_name(names[index - 1])[1] if index else "0")
        while name in names:
            name += "b"
        names[index] = name
    return names


def _split_name(name: str) -> tuple[str, str]:
    digit = next((index for index, letter in enumerate(name) if letter.isdigit()), len(name))
    return name[:digit], name[digit:]


def _class_of(type: str) -> Any:
    return StagePool if type == StagePool.__name__ else getattr(nn, type)


def _class_name(module: nn.Module) -> str:
    kind = nn.utils.parametrize.type_before_parametrizations(module)
    is_impostor = kind.__name__ in LAYER_TYPES and kind != _class_of(kind.__name__)
    return f"Custom{kind.__name__}" if is_impostor else kind.__name__


def type_and_arguments(module: Any) -> tuple[str, dict[str, Any]]:
    if (type := _class_name(module)) not in LAYER_TYPES:
        return type, {}
    names = LAYER_TYPES[type].defaults
    found = {name: getattr(module, name) for name in (*names, *_USUAL) if hasattr(module, name)}
    found = {
        name: value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value for name, value in found.items()
    }
    for name, value in found.items():
        if isinstance(value, tuple) or (name not in names and value != _USUAL[name]):
            return f"{type} with {name}={value!r}", {}
    # Sizes come from the weights, since those who cut a layer down seldom update its attributes.
    if type == "Conv2d":
        filters, inputs, *_ = module.weight.shape
        found |= {"in_channels": inputs * module.groups, "out_channels": filters, "bias": module.bias is not None}
        if found["padding"] == "valid" or (found["padding"] == "same" and found["kernel_size"] % 2):
            found["padding"] = (found["padding"] == "same") * found["dilation"] * (found["kernel_size"] // 2)
        elif found["padding"] == "same":
            return f"{type} with uneven padding", {}
    elif type == "Linear":
        outputs, inputs = module.weight.shape
        found |= {"in_features": inputs, "out_features": outputs, "bias": module.bias is not None}
    elif "num_features" in found:
        found["num_features"] = len(module.weight)
    return type, {name: found[name] for name in names}


@type_checked()
def build(name: str, classes: int | None = None, **options: Any) -> Network:
    """An untrained network, such as `build("vgg16_cifar", classes=10)` or `build("alexnet_2012", lrn=False)`.

    `classes` defaults to 10 for the CIFAR networks and 1,000 for the others. `options` are those of `Options`.
    """
    checked = Options.from_keywords(options)
    table = vary(name, checked)
    net = Network(unroll(table, table.classes if classes is None else classes), name, checked)
    if not table.batch_norm and not net.head().weight.is_meta:
        _kaiming_init(net, gain_squared=2 if table.activation == "relu" else 1)
    return net


@torch.no_grad()
def _kaiming_init(net: Network, gain_squared: int) -> None:
    """Under PyTorch's default, a deep network without batch norm starts with no signal left."""
    for layer in list(net.weighted_layers().values())[:-1]:
        layer.weight.mul_((3 * gain_squared) ** 0.5)  # from a variance of 1 / (3 fan-in)
        layer.get_parameter("bias").zero_()

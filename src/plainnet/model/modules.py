"""Take a module of the user's own for one of plainnet's networks, if that gives the same outputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from plainnet.engine.patterns import is_layer
from plainnet.engine.proxy import original_of
from plainnet.errors import PlainnetError
from plainnet.model.checkpoints import Recognised, recognise
from plainnet.model.description import agree, evaluation_mode, tensor_at
from plainnet.model.pytorch_files import Contents
from plainnet.model.state_dicts import find_state_dict
from plainnet.nets.layers import LAYER_TYPES, Layer, check_layers, input_channels, with_pooled_head
from plainnet.nets.network import Network, type_and_arguments
from plainnet.nets.options import Options, vary
from plainnet.nets.taps import Taps

_PASSED_OVER = ("Flatten", "Identity", "Dropout2d", "Softmax", "LogSoftmax")  # the check shows if any of them mattered
_VGG_DEPTHS = {8: 11, 10: 13, 16: 19}
_ALEXNETS_CONVS = 5
Rows = list[tuple[Any, Layer]]
"""Each of a module's layers, with its description."""


def recognise_module(module: nn.Module, arch: str | None) -> Recognised:
    """By its state dict, or else by its layers in the order that they are declared. The tensors are copies."""
    module = original_of(module)
    problem = "they give other outputs"
    with torch.no_grad(), evaluation_mode(module):
        for candidates in (_as_it_is,) if isinstance(module, Network) else (_by_its_state, _by_its_layers):
            try:
                for found in candidates(module, arch):
                    if _computes_the_same(found, module):
                        return found._replace(tensors={key: each.clone() for key, each in found.tensors.items()})
            except PlainnetError as error:
                problem = str(error).rstrip(".")
    raise PlainnetError(f"plainnet's layers cannot stand for this {type(module).__name__}: {problem}.")


def _as_it_is(net: Any, arch: str | None) -> Iterator[Recognised]:
    rows = list(zip(net.layers(nn.Module).values(), net.describe(), strict=True))
    yield _of_rows(rows, net.architecture, net.options)


def _by_its_state(module: nn.Module, arch: str | None) -> Iterator[Recognised]:
    yield recognise(find_state_dict(Contents(dict(module.state_dict())), "it", None), "it", arch)


def _by_its_layers(module: nn.Module, arch: str | None) -> Iterator[Recognised]:
    leaves = [each for name, each in module.named_modules(remove_duplicate=False) if is_layer(name, each)]
    rows = _named([each for each in leaves if type_and_arguments(each)[0] not in _PASSED_OVER])
    if not (convs := sum(layer.kind == "conv" for _, layer in rows)):
        raise PlainnetError("it has no convolution")
    family = "alexnet" if convs == _ALEXNETS_CONVS else f"vgg{_VGG_DEPTHS.get(convs, 16)}"
    try:
        yield _of_rows(rows, arch or family, Options())
    except PlainnetError:  # its head may be for small images
        yield _of_rows(rows, arch or f"{family}_cifar", Options())


def _named(modules: list[nn.Module]) -> Rows:
    """As the papers name them: by stage and place in VGG, and by number in AlexNet."""
    is_alexnet = sum(isinstance(each, nn.Conv2d) for each in modules) == _ALEXNETS_CONVS
    rows: Rows = []
    counts = dict.fromkeys(("conv", "dense", "pool", "average"), 0)
    place = 0
    for module in modules:
        type, arguments = type_and_arguments(module)
        if type not in LAYER_TYPES:
            raise PlainnetError(f"it has a {type}")
        kind, prefix, _ = LAYER_TYPES[type]
        counts[kind] = counts.get(kind, 0) + 1
        place = 0 if kind == "pool" else place + (kind == "conv")
        if kind == "average":
            name = path = "avgpool"
        elif counts["dense"] or counts["average"]:
            name = f"{prefix}{5 + max(1, counts['dense'])}"
            path = f"classifier.{sum(layer.path.startswith('classifier') for _, layer in rows)}"
        else:
            number = counts["conv"] if is_alexnet else f"{counts['pool'] + 1}_{place}" if place else counts["pool"]
            name = f"{prefix}{number}"
            path = f"features.{len(rows)}"
        while any(layer.name == name for _, layer in rows):
            name += "b"
        rows.append((module, Layer(name, path, type, arguments)))
    return rows


def _of_rows(rows: Rows, architecture: str, options: Options) -> Recognised:
    size = vary(architecture, options).size
    layers = [layer for _, layer in rows]
    if not (dense := [layer.path for layer in layers if layer.kind == "dense"]):
        layers = with_pooled_head(layers, 1, size)
    elif not any(layer.path == "avgpool" for layer in layers):  # every network has something there
        place = next(index for index, layer in enumerate(layers) if layer.path.startswith("classifier"))
        layers.insert(place, Layer("avgpool", "avgpool", "Identity", {}))
    check_layers(layers, size)
    with torch.device("meta"):
        expected = Network(layers, architecture, options).state_dict()
    owners = {layer.path: module for module, layer in rows}
    tensors = {}
    for key, blank in expected.items():
        path, _, name = key.rpartition(".")
        tensors[key] = tensor_at(owners[path], name) if path in owners else torch.zeros_like(blank, device="cpu")
    return Recognised(architecture, options, layers, tensors, dense)


def _computes_the_same(found: Recognised, module: nn.Module) -> bool:
    """Its output may be the logits or their softmax or sigmoid; or for features alone, any of the last maps."""
    like = next(module.parameters())
    with torch.device("meta"):
        net = Network(found.layers, found.architecture, found.options).eval()
    net.load_state_dict({key: tensor.to(like.device) for key, tensor in found.tensors.items()}, assign=True)
    side = vary(found.architecture, found.options).size
    probe = torch.randn(2, input_channels(found.layers), side, side, generator=torch.Generator().manual_seed(0))
    probe[1] *= 3
    try:
        expected = module(probe.to(like))
        if found.dense_keys:
            logits = net(probe.to(like))
            ours = [logits, logits.log_softmax(1), logits.softmax(1), logits.sigmoid()]
        else:
            last = [layer.name for layer in found.layers if layer.path.startswith("features")][-4:]
            ours = list(Taps(net, last)(probe.to(like)).values())
    except (RuntimeError, TypeError, ValueError):
        return False
    return any(agree(each, expected) and _respond_alike(each, expected) for each in ours)


def _respond_alike(found: Tensor, expected: Tensor) -> bool:
    """Biases can drown all else in an untrained network's output, but not the difference between two inputs."""
    return bool(
        (found.diff(dim=0) - expected.diff(dim=0)).norm() <= 0.01 * found.diff(dim=0).norm() + 1e-6 * found.norm()
    )

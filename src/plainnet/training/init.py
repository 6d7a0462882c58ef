"""A run's first weights: drawn as its recipe says, or copied from a trained model."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from plainnet.data.preprocessing import from_rgb
from plainnet.model import Model
from plainnet.nets.layers import Layer, pooled_stages
from plainnet.nets.network import Network, build
from plainnet.nets.options import vary
from plainnet.nets.pooling import StagePool
from plainnet.training.layer_schedule import blocks_of, can_whiten
from plainnet.training.setup import Setup, own_names
from plainnet.training.symmetry import Twins

_SAMPLE_PIXELS = 5000 * 32 * 32  # of the training set, for an initialisation to look at
_VARIANCE_FLOOR = 5e-4  # keeps directions with almost no signal from being blown up
_FEWEST_CLASSES_FOR_GLOROT = 100  # the fewer the classes, the more sharply the loss curves in the last layer
_SCALE_BEFORE_LRN = 64.0  # its constants are made for pixels in 0..255; at unit variance it would do nothing


def first_network(setup: Setup, images: Sequence[np.ndarray]) -> Network:
    """`images` are the training images."""
    config = setup.settings.config
    recipe = setup.settings.recipe
    preprocessing = setup.settings.preprocessing
    layers = setup.layers()
    torch.manual_seed(config.seed)
    if setup.start is not None and _weighted(layers[:-1]).items() <= _weighted(setup.start.net.describe()).items():
        with torch.device("meta"):  # drawing VGG16's weights only to replace them is slow
            net = Network(layers, str(config.arch), config.network_options())
        net.to_empty(device="cpu")
    else:
        net = build(str(config.arch), len(setup.dataset.classes), **config.network_options().given())
        sample = torch.randperm(len(images))[: max(2, _SAMPLE_PIXELS // preprocessing.size**2)].tolist()
        inputs = from_rgb(preprocessing.normalise(preprocessing.pixels(images[row] for row in sample)), net)
        initialise(net, recipe.initialisation, inputs, recipe.symmetric, recipe.late_layers())
    if setup.start is not None:
        transfer(setup.start, net, setup.dataset.classes if setup.dataset.targets is None else (), recipe.copied_convs)
    return net


def _weighted(layers: Sequence[Layer]) -> dict[str, str]:
    return {layer.name: repr(layer) for layer in layers if layer.kind in ("conv", "batch_norm", "dense")}


@torch.no_grad()
def transfer(source: Model, net: Network, classes: Sequence[str], copied_convs: int | None) -> None:
    """Copy layers by name. A deeper network's new layers begin as the identity, so that it starts as good.

    VGG's section 3.1 instead copies only the first few convolutions, `copied_convs`, and the dense layers.
    """
    convs = list(source.net.layers(nn.Conv2d))
    new = [conv for name, conv in net.layers(nn.Conv2d).items() if name not in convs]
    skipped = convs[copied_convs:] if copied_convs and new else []
    kept = list(net.layers(nn.Module))[:-1]
    for name, layer in list(source.net.layers(nn.Module).items())[:-1]:
        if layer.state_dict() and name in kept and name.replace("bn", "conv") not in skipped:
            net.layer(name).load_state_dict(layer.state_dict())
    for conv in [] if copied_convs else new:
        nn.init.dirac_(conv.weight, conv.groups)
        conv.get_parameter("bias").zero_()
    known = own_names(source, classes) if source.net.head().in_features == net.head().in_features else None
    for name, parameter in net.head().named_parameters():
        if known and (trained := getattr(source.net.head(), name)) is not None:
            parameter.copy_(trained[[known.index(each) for each in classes]])
        else:
            parameter.zero_()  # random logits would send large gradients through the trained layers


@torch.no_grad()
def initialise(net: Network, method: str, images: Tensor, symmetric: bool = False, late: Sequence[str] = ()) -> None:
    """`images` is a normalised sample of the training set. Parameters that are not to be trained are frozen.

    The `late` convolutions are left as the identity.
    """
    if method == "whitened":
        _for_batch_norm(net, images, symmetric)
    elif method == "unit_variance":
        _with_unit_variance(net, images, late)
    elif method in ("alexnet", "glorot"):
        _as_in_the_papers(net, method)


def output_scale(net: Network, name: str) -> float:
    """The standard deviation that the `unit_variance` initialisation gives a layer's output."""
    architecture = vary(net.architecture, net.options)
    feeds_lrn = any(conv.name == name and conv.lrn for conv in architecture.convs)
    return _SCALE_BEFORE_LRN if feeds_lrn and architecture.activation == "relu" and not architecture.batch_norm else 1.0


def _as_in_the_papers(net: Network, method: str) -> None:
    """With two values from Caffe's AlexNet. At the papers' own, the first steps overshoot and the network dies."""
    for name, layer in net.weighted_layers().items():
        is_hidden_dense = isinstance(layer, nn.Linear) and layer is not net.head()
        if method == "alexnet":
            layer.weight.normal_(0, 0.01)
        elif is_hidden_dense and net.head().out_features < _FEWEST_CLASSES_FOR_GLOROT:
            layer.weight.normal_(0, 0.005)
        else:
            nn.init.xavier_uniform_(layer.weight)
        starts_active = method == "alexnet" and (name in ("conv2", "conv4", "conv5") or is_hidden_dense)
        layer.get_parameter("bias").fill_(0.1 if starts_active else 0)  # the paper has 1


def _for_batch_norm(net: Network, images: Tensor, symmetric: bool) -> None:
    for conv in net.layers(nn.Conv2d).values() if symmetric else ():
        conv.weight.mul_(math.sqrt(2))  # averaging with a random twin will halve its variance
    _whiten_and_pass_through(net, images, symmetric)
    if symmetric:
        Twins(net).tie()
    head = net.head()
    head.weight.div_(head.weight.std() * head.in_features)
    for layer in net.weighted_layers().values():
        layer.get_parameter("bias").zero_().requires_grad_(False)
    for norm in net.layers(nn.BatchNorm2d).values():
        norm.weight.requires_grad_(False)


def _with_unit_variance(net: Network, images: Tensor, late: Sequence[str]) -> None:
    """Scale and centre each layer on real images, in order (after Mishkin and Matas, 2016)."""
    _whiten_and_pass_through(net, images)
    x = images[: max(8, len(images) // 20)]
    weighted = net.weighted_layers()
    for name in late:
        weighted.pop(name).get_parameter("bias").zero_()
    passed_over = blocks_of(net, late)
    stages = dict.fromkeys(pooled_stages(net.describe()), x)
    for name, layer in net.layers(nn.Module).items():
        if isinstance(layer, StagePool):
            x = layer(*stages.values())
        elif not isinstance(layer, nn.Dropout) and name not in passed_over:
            x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
        if name in stages:
            stages[name] = x
        if name in weighted:
            mean = x.mean([axis for axis in range(x.ndim) if axis != 1], keepdim=True)
            factor = output_scale(net, name) / (x - mean).std().clamp(min=1e-3)
            weighted[name].weight.mul_(factor)
            layer.get_parameter("bias").sub_(mean.flatten()).mul_(factor)
            x = (x - mean) * factor
    for parameter in net.head().parameters():  # so that the first guesses are nearly even
        parameter.mul_(0.1)


def _whiten_and_pass_through(net: Network, images: Tensor, symmetric: bool = False) -> None:
    """The first layer whitens, if it has the filters for that, and later ones begin near the identity."""
    first, *others = net.layers(nn.Conv2d).values()
    if can_whiten(first.out_channels, first.weight[0].numel()):
        _whiten(first, next(iter(net.layers(nn.BatchNorm2d).values()), None), images, symmetric)
        first.weight.requires_grad_(False)
    for conv in others:
        if conv.groups == 1:
            nn.init.dirac_(conv.weight[: conv.in_channels])


def _whiten(conv: nn.Conv2d, norm: nn.BatchNorm2d | None, images: Tensor, symmetric: bool) -> None:
    """Filters become plus and minus the principal components of the patches, so that ReLU loses nothing."""
    size = conv.weight[0].numel()
    moments = torch.zeros(size, size, dtype=torch.float64)
    count = 0
    for chunk in images.split(max(1, len(images) // 20)):
        patches = nn.functional.unfold(chunk, conv.kernel_size).transpose(1, 2).reshape(-1, size).double()
        moments = moments + patches.T @ patches
        count = count + len(patches)
    mirror = torch.arange(size).view(conv.weight.shape[1:]).flip(-1).flatten()
    if symmetric:
        moments = (moments + moments[mirror][:, mirror]) / 2
    variances, components = torch.linalg.eigh(moments / count)
    if symmetric:  # mirroring now keeps or negates each component, but for rounding
        components = (components + components[mirror] * (components * components[mirror]).sum(0).sign()) / 2
    # Grey images have empty components. Those filters stay random: a silent channel makes gradients explode.
    has_signal = variances > _VARIANCE_FLOOR / 10
    variances = variances[has_signal].flip(0)
    components = components[:, has_signal].flip(1)
    filters = (components / (variances + _VARIANCE_FLOOR).sqrt()).T.reshape(-1, *conv.weight.shape[1:])
    conv.weight[: 2 * len(filters)] = torch.stack([filters, -filters], 1).flatten(0, 1)
    if norm is not None:  # which would undo the floor by giving every filter unit variance
        norm.weight[: 2 * len(filters)] = (variances / (variances + _VARIANCE_FLOOR)).sqrt().repeat_interleave(2)

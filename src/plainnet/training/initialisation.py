"""Each recipe's starting weights."""

import math

import torch
from torch import Tensor, nn

from plainnet.nets.builder import Network
from plainnet.training.symmetry import Twins

SAMPLE_PIXELS = 5000 * 32 * 32
"""How much of the training set an initialisation looks at."""
_VARIANCE_FLOOR = 5e-4  # keeps directions with almost no signal from being blown up
_FEWEST_CLASSES_FOR_GLOROT = 100  # the fewer the classes, the more sharply the loss curves in the last layer
_SCALE_BEFORE_LRN = 64.0  # its constants are made for pixels in 0..255; at unit variance it would do nothing


@torch.no_grad()
def initialise(net: Network, method: str, images: Tensor, symmetric: bool = False) -> None:
    """`images` is a normalised sample of the training set. Parameters that are not to be trained are frozen."""
    if method == "whitened":
        _for_batch_norm(net, images, symmetric)
    elif method == "unit_variance":
        _with_unit_variance(net, images)
    elif method in ("alexnet", "glorot"):
        _as_in_the_papers(net, method)


def output_scale(net: Network, name: str) -> float:
    """The standard deviation that the `unit_variance` initialisation gives a layer's output."""
    architecture = net.architecture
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


def _with_unit_variance(net: Network, images: Tensor) -> None:
    """Scale and centre each layer on real images, in order (after Mishkin and Matas, 2016)."""
    _whiten_and_pass_through(net, images)
    x, weighted = images[: max(8, len(images) // 20)], net.weighted_layers()
    for name in net.layer_paths:
        layer = net.layer(name)
        x = x if isinstance(layer, nn.Dropout) else layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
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
    if first.out_channels >= 2 * first.weight[0].numel():
        _whiten(first, next(iter(net.layers(nn.BatchNorm2d).values()), None), images, symmetric)
        first.weight.requires_grad_(False)
    for conv in others:
        if conv.groups == 1:
            nn.init.dirac_(conv.weight[: conv.in_channels])


def _whiten(conv: nn.Conv2d, norm: nn.BatchNorm2d | None, images: Tensor, symmetric: bool) -> None:
    """Filters become plus and minus the principal components of the patches, so that ReLU loses nothing."""
    size = conv.weight[0].numel()
    moments, count = torch.zeros(size, size, dtype=torch.float64), 0
    for chunk in images.split(max(1, len(images) // 20)):
        patches = nn.functional.unfold(chunk, conv.kernel_size).transpose(1, 2).reshape(-1, size).double()
        moments, count = moments + patches.T @ patches, count + len(patches)
    mirror = torch.arange(size).view(conv.weight.shape[1:]).flip(-1).flatten()
    if symmetric:
        moments = (moments + moments[mirror][:, mirror]) / 2
    variances, components = torch.linalg.eigh(moments / count)
    if symmetric:  # mirroring now keeps or negates each component, but for rounding
        components = (components + components[mirror] * (components * components[mirror]).sum(0).sign()) / 2
    # Grey images have empty components. Those filters stay random: a silent channel makes gradients explode.
    has_signal = variances > _VARIANCE_FLOOR / 10
    variances, components = variances[has_signal].flip(0), components[:, has_signal].flip(1)
    filters = (components / (variances + _VARIANCE_FLOOR).sqrt()).T.reshape(-1, *conv.weight.shape[1:])
    conv.weight[: 2 * len(filters)] = torch.stack([filters, -filters], 1).flatten(0, 1)
    if norm is not None:  # which would undo the floor by giving every filter unit variance
        norm.weight[: 2 * len(filters)] = (variances / (variances + _VARIANCE_FLOOR)).sqrt().repeat_interleave(2)

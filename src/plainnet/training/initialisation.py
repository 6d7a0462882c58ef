"""The tuned recipe's starting weights: a whitening first layer, and later layers that begin near the identity."""

import torch
from torch import Tensor, nn

from plainnet.nets.builder import Network

WHITENING_IMAGES = 5000
_VARIANCE_FLOOR = 5e-4  # keeps directions with almost no signal from being blown up


@torch.no_grad()
def initialise_whitened(net: Network, images: Tensor) -> None:
    """`images` is a normalised sample of the training set. Freezes all that this recipe does not train."""
    convs = [layer for layer in net.features if isinstance(layer, nn.Conv2d)]
    norms = [layer for layer in net.features if isinstance(layer, nn.BatchNorm2d)]
    _whiten(convs[0], norms[0], images)
    for conv in convs[1:]:
        nn.init.dirac_(conv.weight[: conv.in_channels])
    head = net.classifier
    head.weight.div_(head.weight.std() * head.in_features)

    biases = [bias for bias in (*(conv.bias for conv in convs), head.bias) if bias is not None]
    for bias in biases:
        bias.zero_()
    for parameter in (convs[0].weight, *biases, *(norm.weight for norm in norms)):
        parameter.requires_grad_(False)


def _whiten(conv: nn.Conv2d, norm: nn.BatchNorm2d, images: Tensor) -> None:
    """Filters become plus and minus the principal components of the patches, so that ReLU loses nothing."""
    size = conv.weight[0].numel()
    moments, count = torch.zeros(size, size, dtype=torch.float64), 0
    for chunk in images.split(250):
        patches = nn.functional.unfold(chunk, conv.kernel_size).transpose(1, 2).reshape(-1, size).double()
        moments, count = moments + patches.T @ patches, count + len(patches)
    variances, components = torch.linalg.eigh(moments / count)
    # Grey images have empty components. Those filters stay random: a silent channel makes gradients explode.
    has_signal = variances > _VARIANCE_FLOOR / 10
    variances, components = variances[has_signal], components[:, has_signal]
    filters = (components / (variances + _VARIANCE_FLOOR).sqrt()).T.reshape(-1, *conv.weight.shape[1:])
    conv.weight[: 2 * len(filters)] = torch.cat([filters, -filters])
    # Batch norm would undo the floor by giving every filter unit variance.
    norm.weight[: 2 * len(filters)] = (variances / (variances + _VARIANCE_FLOOR)).sqrt().repeat(2)

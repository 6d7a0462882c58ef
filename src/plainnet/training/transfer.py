"""Start a network from a trained model."""

from collections.abc import Sequence

import torch
from torch import nn

from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.model.file import first_mismatch
from plainnet.nets.architectures import Architecture
from plainnet.nets.builder import Network
from plainnet.nets.summary import summarise

_CONVS_THAT_THE_PAPER_COPIES = 4


def check_transfer(source: Model, name: str, architecture: Architecture) -> None:
    """Every layer of the source but its head must have a namesake of the same shape."""
    with torch.device("meta"):
        net = Network(architecture, len(source.classes))
    for layer in source.net.layer_paths:
        if state := source.net.layer(layer).state_dict():
            problem = (
                first_mismatch(state, net.layer(layer).state_dict()) if layer in net.layer_paths else "it is missing"
            )
            if problem:
                raise PlainnetError(
                    f"The weights are for {source.architecture} and do not fit {name} at {layer}: {problem}."
                )


def layers_to_freeze(architecture: Architecture, first_trained: str | None) -> tuple[str, ...]:
    """All before the convolution `first_trained`, and the hidden dense layers. With None, all but the head."""
    *layers, _ = (layer for layer in summarise(architecture, 1).layers if layer.parameters)
    names = [layer.name for layer in layers]
    if first_trained is not None:
        check_choice("convolution", first_trained, [conv.name for conv in architecture.convs])
    start = len(names) if first_trained is None else names.index(first_trained)
    return tuple(layer.name for index, layer in enumerate(layers) if index < start or layer.kind == "dense")


@torch.no_grad()
def transfer(source: Model, net: Network, classes: Sequence[str], as_in_the_paper: bool) -> None:
    """Copy layers by name. A deeper network's new layers begin as the identity, so that it starts as good.

    VGG's section 3.1 instead copies only the first four convolutions and the dense layers into a deeper network.
    """
    convs = list(source.net.layers(nn.Conv2d))
    new = [conv for name, conv in net.layers(nn.Conv2d).items() if name not in convs]
    skipped = convs[_CONVS_THAT_THE_PAPER_COPIES:] if as_in_the_paper and new else []
    for name in source.net.layer_paths:
        layer = source.net.layer(name)
        if layer.state_dict() and layer is not source.net.head() and name.replace("bn", "conv") not in skipped:
            net.layer(name).load_state_dict(layer.state_dict())
    for conv in [] if as_in_the_paper else new:
        nn.init.dirac_(conv.weight, conv.groups)
        conv.get_parameter("bias").zero_()
    known = next((names for names in (source.classes, source.wnids or []) if sorted(names) == sorted(classes)), None)
    for parameter, trained in zip(net.head().parameters(), source.net.head().parameters(), strict=True):
        if known:
            parameter.copy_(trained[[known.index(name) for name in classes]])
        else:
            parameter.zero_()  # random logits would send large gradients through the trained layers

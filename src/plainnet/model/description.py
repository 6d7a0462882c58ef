"""All that a model file holds besides its tensors, and how a network is made from the two."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from plainnet.data.preprocessing import Preprocessing
from plainnet.data.reading import Reading
from plainnet.data.splits import Split, unpack
from plainnet.errors import PlainnetError, check_choice
from plainnet.model.familiarity import Familiarity
from plainnet.model.out_of_fold import OutOfFold
from plainnet.nets.layers import Layer, check_layers, input_channels
from plainnet.nets.network import Network
from plainnet.nets.options import Options, vary
from plainnet.tasks import TASKS

Unknown = Literal["head", "output", "order"]
"""What another tool's checkpoint left open: it has no head, its one output no meaning, or its classes no names."""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a model remembers of its training, so that it is never scored on its own training images unawares."""

    epochs_done: int
    epochs_planned: int
    split: Split
    inherited: str = ""
    """The packed digests of the images that the starting weights had trained on."""
    reading: Reading = field(default_factory=Reading)
    """How the run read its data, but for any folder."""
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    """The loss and the metric after each epoch, by their names in the run's history."""
    out_of_fold: OutOfFold | None = field(default=None, repr=False)
    familiarity: Familiarity | None = field(default=None, repr=False)
    network: str = ""
    """The `quick_digest` of the network that those two are true of."""

    def __post_init__(self) -> None:
        self.trained_on()

    def trained_on(self) -> np.ndarray:
        return np.concatenate([unpack(packed) for packed in (self.split.train, self.split.groups, self.inherited)])


@dataclass(frozen=True, kw_only=True)
class Description:
    architecture: str
    options: Options
    """With the architecture, where the layers came from before any edit."""
    layers: list[Layer]
    task: str = "classes"
    classes: list[str]
    wnids: list[str] | None = None
    preprocessing: Preprocessing
    provenance: Provenance | None = None
    unknown: Unknown | None = None

    def __post_init__(self) -> None:
        vary(self.architecture, self.options)
        check_choice("task", self.task, TASKS)
        check_layers(self.layers, self.preprocessing.size)
        check_names(self.layers[-1].arguments["out_features"], self.classes, self.wnids)

    def empty_network(self) -> Network:
        """On the meta device."""
        try:
            with torch.device("meta"):
                net = Network(self.layers, self.architecture, self.options)
            if net.describe() == self.layers:
                return net.eval()
        except (KeyError, ValueError, AttributeError, RuntimeError):
            pass
        raise PlainnetError("The layers in the model's description do not make a network. Use another copy.")


@contextmanager
def evaluation_mode(net: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in net.modules()}
    net.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def check_names(outputs: int, classes: list[str], wnids: list[str] | None) -> None:
    if outputs != len(classes):
        raise PlainnetError(f"The network has {outputs} outputs, but {len(classes)} class names. Set model.classes.")
    if wnids is not None and len(wnids) != len(classes):
        raise PlainnetError(f"The model has {len(classes)} classes, but {len(wnids)} wnids. Set model.wnids to None.")


def quick_digest(net: Network) -> str:
    """Of its layers and a sample of its weights, so it changes with any edit or training."""
    digest = xxhash.xxh3_64(repr(net.describe()).encode())
    for layer in net.weighted_layers().values():
        digest.update(layer.weight.detach()[:, 0].float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def plain_copy(net: Network, description: Description) -> Network:
    """The network that a file would hold, on the same tensors. Pruning masks and parametrisations are folded in."""
    plain = description.empty_network()
    if runs_code := has_own_code(net):  # first, because a pruned layer works out its weight only when it runs
        side = description.preprocessing.size
        shape = 2, input_channels(description.layers), side, side
        probe = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(next(net.parameters()))
        expected = net(probe)
    try:
        plain.load_state_dict({key: tensor_at(net, key) for key in plain.state_dict()}, assign=True)
    except RuntimeError as error:
        raise PlainnetError(
            f"A layer's tensors do not fit each other: {str(error).splitlines()[-1].strip()}"
        ) from error
    if runs_code and not agree(plain(probe), expected):
        raise PlainnetError("A hook or a replaced forward changes the network's output, and no file can hold code.")
    return plain


def has_own_code(net: nn.Module) -> bool:
    hooked = (each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in net.modules())
    return type(net).forward is not Network.forward or any(hooked)


def tensor_at(net: nn.Module, key: str) -> Tensor:
    path, _, name = key.rpartition(".")
    return getattr(net.get_submodule(path), name).detach()


def agree(found: Tensor, expected: object) -> bool:
    if not isinstance(expected, Tensor) or found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= 1e-4 * found.norm())

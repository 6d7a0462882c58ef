"""Find the one network among all that a training script saved, and give its tensors plainnet's keys."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from plainnet.errors import PlainnetError
from plainnet.model.pytorch_files import Contents
from plainnet.terminal import abridged, say

_WRAPPER = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")  # of DataParallel, torch.compile and AveragedModel
_FIRST_FILTERS = re.compile(r"(.*?)((?:features?\.|slice1\.)?0|conv1_1)\.weight")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])")
_TIMM_HEAD = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}
_BOOKKEEPING = ("n_averaged", "total_ops", "total_params", "mean", "std")
_WEIGHTS = (".weight", ".bias", ".running_mean", ".running_var")


class StateDict(NamedTuple):
    tensors: dict[str, Tensor]
    """Under `features.` and `classifier.`, but for any that have no place."""
    is_slimming: bool
    """Whether it is laid out as Liu et al.'s network slimming has it, which ends in an average pool."""


def find_state_dict(contents: Contents, origin: object, key: str | None) -> StateDict:
    """`key` says which, where the file holds several networks."""
    tensors = _unmasked({_WRAPPER.sub("", name): tensor for name, tensor in contents.tensors.items()})
    if odd := next((name for name in contents.odd_tensors if name.endswith(_WEIGHTS)), None):
        raise PlainnetError(f"In {origin}, {odd} is not a plain tensor of real numbers. Save the weights as float32.")
    starts = {
        found[1]: found[2]
        for name, tensor in tensors.items()
        if tensor.ndim == 4 and (found := _FIRST_FILTERS.fullmatch(name)) and found[1][-1:] in ("", ".")
    }
    starts = {
        prefix: first
        for prefix, first in starts.items()
        if not first.isdigit() or tensors[f"{prefix}0.weight"].shape[1] <= 4
    }
    if not starts:
        strange = next(iter(tensors), None)
        reason = f"is not an AlexNet or a VGG: {strange} has no place in one" if strange else "holds no state dict"
        raise PlainnetError(f"{origin} {reason}.")
    prefix = _choose(list(starts), origin, key)
    others = tuple(other for other in starts if other != prefix and not prefix.startswith(other))
    ours = {name: tensor for name, tensor in tensors.items() if not name.startswith(others)}
    inside = {name.removeprefix(prefix): tensor for name, tensor in ours.items() if name.startswith(prefix)}
    inside = {name: tensor for name, tensor in inside.items() if name.rpartition(".")[2] not in _BOOKKEEPING}
    renamed = _renamed(inside, starts[prefix])
    outside = [
        name
        for name, tensor in ours.items()
        if not name.startswith(prefix) and name.endswith(".weight") and tensor.ndim > 1
    ]
    if outside and key is None and any(name.startswith("classifier") for name in renamed):
        raise PlainnetError(
            f"{origin} has {outside[0]} beside its network, which may be part of the head. "
            f"To load the network alone, use --key {prefix[:-1]}."
        )
    return StateDict(renamed, starts[prefix].startswith("feature."))


def _choose(prefixes: list[str], origin: object, key: str | None) -> str:
    """Of weights and their running average, the weights themselves."""
    names = {prefix.removesuffix("."): prefix for prefix in prefixes}
    if key is not None:
        fitting = [name for name in names if name == key] or [name for name in names if f".{key}." in f".{name}."]
    else:
        fitting = [name for name in names if not _AVERAGED.search(name)] or list(names)
    if len(fitting) != 1:
        raise PlainnetError(
            f"{origin} holds these networks: {abridged(list(map(repr, names)))}. Choose one with --key."
        )
    if key is None and len(names) > 1:
        say(f"{origin} also holds averaged weights. To load those, use --key {min(names.keys() - set(fitting))}.")
    return names[fitting[0]]


def _unmasked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the masks of `torch.nn.utils.prune` and of `torch.ao.pruning` folded in."""
    for name in [name for name in tensors if name.endswith(("_orig", ".original"))]:
        plain = re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name).removesuffix("_orig")
        mask = (
            name.removesuffix("_orig") + "_mask" if name.endswith("_orig") else name.removesuffix("original") + "0.mask"
        )
        if mask in tensors and tensors[mask].shape == tensors[name].shape and tensors[name].is_contiguous():
            tensors[plain] = tensors.pop(name) * tensors.pop(mask)
    return tensors


def _renamed(tensors: Mapping[str, Tensor], first: str) -> dict[str, Tensor]:
    if first == "conv1_1":
        return _by_the_papers_names(tensors)
    renamed = {}
    for name, tensor in tensors.items():
        layer, _, part = re.sub(r"^(feature\.|slice\d\.|(?=\d+\.))", "features.", name).rpartition(".")
        if layer in _TIMM_HEAD and tensor.ndim == 4:  # its dense layers are convolutions
            tensor = tensor.flatten(1) if tensor.is_contiguous() else tensor
        renamed[f"{_TIMM_HEAD.get(layer, layer)}.{part}" if layer else part] = tensor
    return renamed


def _by_the_papers_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """conv1_1 to fc8, as conversions from Caffe have them."""
    layers = defaultdict(dict)  # type: ignore[var-annotated]
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        layers[layer][part] = tensor
    convs = sorted(layer for layer in layers if re.fullmatch(r"conv[1-5]_[1-4]", layer))
    keys = {layer: f"features.{2 * place + int(layer[4]) - 1}" for place, layer in enumerate(convs)}
    keys |= {"fc6": "classifier.0", "fc7": "classifier.3", "fc8": "classifier.6"}
    return {f"{keys.get(layer, layer)}.{part}": tensor for layer, own in layers.items() for part, tensor in own.items()}

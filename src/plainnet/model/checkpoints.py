"""Work out which network another tool's state dict holds, from its keys and shapes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from plainnet.errors import PlainnetError
from plainnet.model.file import first_mismatch
from plainnet.model.state_dicts import StateDict
from plainnet.nets.architectures import ARCHITECTURES, LARGEST_SMALL_INPUT, find_architecture
from plainnet.nets.layers import LAYER_TYPES, Layer, check_layers, unroll
from plainnet.nets.network import Network
from plainnet.nets.options import Options, vary

_IMAGENETS_CLASSES = 1000


class Recognised(NamedTuple):
    architecture: str
    options: Options
    layers: list[Layer]
    tensors: dict[str, Tensor]
    """Under the keys of plainnet's network."""
    dense_keys: list[str]
    """Where the file had its dense layers, which hints at the tool that wrote it. With none, the head is all zeros."""


def recognise(state: StateDict, origin: object, arch: str | None) -> Recognised:
    """The network whose keys and shapes are exactly these. With `arch`, feature layers need only be in its order."""
    tensors = state.tensors
    keys = sorted({key.rpartition(".")[0] for key in tensors}, key=_place)
    weights = {key: tensors[f"{key}.weight"] for key in keys if f"{key}.weight" in tensors}
    convs = [key for key in weights if key.startswith("features") and weights[key].ndim == 4]
    head = [key for key in weights if key.startswith("classifier")]
    dense = [key for key in head if weights[key].ndim == 2]
    if not convs or head[-1:] != dense[-1:] or head[:1] != dense[:1]:
        raise PlainnetError(f"{origin} is not an AlexNet or a VGG: {(head or keys)[-1]}.weight has no place in one.")
    *hidden, classes = [len(weights[key]) for key in dense] or [1]
    if not classes:
        raise PlainnetError(f"{origin} has no outputs. A network needs at least one class.")
    found = Options(
        batch_norm=any(key.startswith("features") and key.endswith(".running_mean") for key in tensors),
        widths=tuple(len(weights[key]) for key in convs),
        in_channels=weights[convs[0]].shape[1],
        **{"dense": tuple(hidden)} if dense else {"head": "pooled"},
    )
    has_biases = any(f"{key}.bias" in tensors for key in convs)

    nearest = (-1.0, "")
    for name, options in _candidates(arch, found):
        try:
            layers = _as_saved(unroll(vary(name, options), classes), has_biases, state.is_slimming)
            layers = _with_their_head(layers, head, weights, origin)
            check_layers(layers, find_architecture(name).size)
        except _Unclear:
            raise
        except PlainnetError as error:  # such as an odd width under two groups
            nearest = max(nearest, (-0.5, f"{name}: {str(error).rstrip('.')}"))
            continue
        with torch.device("meta"):
            expected = Network(layers, name, options).state_dict()
        renamed = _rename(tensors, keys, expected, features_by_order=arch is not None)
        counters = [key for key in expected if key.endswith("num_batches_tracked")]  # old files lack them
        blank = [key for key in expected if key.startswith("classifier") and not dense]
        renamed = {key: torch.zeros_like(expected[key], device="cpu") for key in (*counters, *blank)} | renamed
        if (problem := first_mismatch(renamed, expected)) is None:
            return Recognised(name, options, layers, renamed, dense)
        agreeing = sum(key in renamed and renamed[key].shape == tensor.shape for key, tensor in expected.items())
        if (likeness := agreeing / len(expected | renamed)) > nearest[0]:
            nearest = (likeness, f"{name}: {problem}")
    raise PlainnetError(f"{origin} {'does not fit' if arch else 'fits no known network. The nearest is'} {nearest[1]}.")


class _Unclear(PlainnetError):
    """Whatever the architecture."""


def _place(key: str) -> list[tuple[int, str]]:
    return [(len(part), part) for part in key.split(".")]  # puts features.10 after features.9


def _candidates(arch: str | None, found: Options) -> Iterator[tuple[str, Options]]:
    """Those that need the fewest changes come first, so that `vgg16_bn` goes by that name."""
    candidates = []
    for name in [arch] if arch else ARCHITECTURES:
        base = find_architecture(name)
        usual = {**vars(base), "widths": tuple(conv.filters for conv in base.convs)}
        changes = {key: value for key, value in found.given().items() if value != usual[key]}
        if arch and base.size > LARGEST_SMALL_INPUT:  # vgg16 is not vgg16_bn
            changes.pop("batch_norm", None)
        if len(found.widths or ()) != len(base.convs):
            changes.pop("widths")
        candidates.append((name, Options.from_keywords(changes)))
    return iter(sorted(candidates, key=lambda each: (each[1].widths is not None, each[1].batch_norm is not None)))


def _as_saved(layers: list[Layer], has_biases: bool, ends_in_an_average: bool) -> list[Layer]:
    last_pool = [layer for layer in layers if layer.kind == "pool"][-1]
    if ends_in_an_average:
        average = replace(
            last_pool, type="AvgPool2d", arguments=LAYER_TYPES["AvgPool2d"].defaults | last_pool.arguments
        )
        layers = [average if layer is last_pool else layer for layer in layers]
    return [
        replace(layer, arguments=layer.arguments | {"bias": has_biases}) if layer.kind == "conv" else layer
        for layer in layers
    ]


def _room_between(first: str, second: str) -> bool:
    """Whether their places leave room for a layer without weights, which is then taken to be an activation."""
    ours, theirs = (
        [int(part) if part.isdecimal() else math.nan for part in key.split(".")[1:]] for key in (first, second)
    )
    parting = next((place for place, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
    return not (ours and theirs) or theirs[parting] - ours[parting] != 1 or any(theirs[parting + 1 :])


def _with_their_head(layers: list[Layer], head: list[str], weights: dict[str, Tensor], origin: object) -> list[Layer]:
    """With their batch norms, and without the activations that their keys leave no room for."""
    gaps = [_room_between(*pair) for pair in pairwise(head)]
    if (
        "classifier.6" in head[:-1]
        and len(weights["classifier.6"]) == _IMAGENETS_CLASSES
        and gaps[head.index("classifier.6")]
    ):
        raise _Unclear(
            f"{origin} has layers after ImageNet's last, and does not say what lies between. "
            "Give the module itself to plainnet.load."
        )
    if all(gaps) and all(weights[key].ndim == 2 for key in head):
        return layers
    rows: list[tuple[str, str, dict[str, int]]] = []
    number = 5
    for key, has_gap in zip(head, [*gaps, False], strict=True):
        if weights[key].ndim == 2:
            number += 1
            rows.append(
                (f"fc{number}", "Linear", {"in_features": weights[key].shape[1], "out_features": len(weights[key])})
            )
        else:
            rows.append((f"bn{number}", "BatchNorm1d", {"num_features": weights[key].numel()}))
        if has_gap:
            is_taken = any(name == f"relu{number}" for name, _, _ in rows)
            rows.append((f"relu{number}" + "b" * is_taken, "ReLU", {}))
    own = (
        Layer(name, f"classifier.{index}", type, LAYER_TYPES[type].defaults | sizes)
        for index, (name, type, sizes) in enumerate(rows)
    )
    return [*(layer for layer in layers if not layer.path.startswith("classifier")), *own]


def _rename(
    tensors: dict[str, Tensor], keys: list[str], expected: dict[str, Tensor], features_by_order: bool
) -> dict[str, Tensor]:
    """Tools place dropout differently, so dense layers are matched by their order."""
    own = list(dict.fromkeys(key.rpartition(".")[0] for key in expected))
    names: dict[str, str] = {}
    for prefix in ("classifier", "features") if features_by_order else ("classifier",):
        theirs, ours = ([key for key in side if key.startswith(prefix)] for side in (keys, own))
        if len(theirs) == len(ours):
            names.update(zip(theirs, ours, strict=True))
    parts = {key: key.rpartition(".") for key in tensors}
    return {names.get(layer, layer) + dot + part: tensors[key] for key, (layer, dot, part) in parts.items()}

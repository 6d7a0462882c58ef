"""Read another tool's checkpoint, and work out which network it holds."""

import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from plainnet.errors import PlainnetError
from plainnet.model.file import first_mismatch
from plainnet.model.legacy_format import MAGIC, read_legacy_file
from plainnet.nets.architectures import ARCHITECTURES, LARGEST_SMALL_INPUT, find_architecture
from plainnet.nets.network import Network, build
from plainnet.nets.options import Options

_SAVED_BY_PYTORCH = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl|" + MAGIC.pattern, re.DOTALL)
_SHORTEST_TOLD = 16  # bytes
_WRAPPERS = ("state_dict", "net", "model", "model_state_dict")
_TIMM_HEAD = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}


class Recognised(NamedTuple):
    architecture: str
    options: Options
    classes: int
    tensors: dict[str, Tensor]
    """Under the keys of plainnet's network."""
    dense_keys: list[str]
    """Where the file had its dense layers, which hints at the tool that wrote it."""


def read_pytorch_file(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # they only precede the real error
            is_legacy = MAGIC.match(file.peek())
            content = read_legacy_file(file) if is_legacy else torch.load(file, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise any type
        raise PlainnetError(f"{path} {_why_unreadable(path, str(error))}") from error
    while isinstance(content, Mapping) and (wrapper := next((key for key in _WRAPPERS if key in content), None)):
        content = content[wrapper]
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise PlainnetError(f"{path} holds no state dict, either bare or under one of: {', '.join(_WRAPPERS)}.")
    for key, tensor in content.items():
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_complex() or tensor.is_quantized:
            raise PlainnetError(f"In {path}, {key} is not a plain tensor of real numbers. Save the weights as float32.")
    return {str(key): tensor for key, tensor in content.items()}


def _why_unreadable(path: Path, report: str) -> str:
    cure = "Save the network's state_dict() with torch.save."
    if needed := re.search(r"GLOBAL (\S+)", report):
        return f"would have to run code ({needed[1]}) to be opened. {cure}"
    if "TorchScript" in report:
        return f"is a TorchScript program, which would have to run code to be opened. {cure}"
    with path.open("rb") as file:
        opening = file.read(512)
    if len(opening) >= _SHORTEST_TOLD:
        if not _SAVED_BY_PYTORCH.match(opening):
            return "is not a model file that plainnet reads. Give a safetensors file, or a state dict from torch.save."
        if "Unsupported operand" in report:
            return f"is pickled in a way that PyTorch cannot open without running code. {cure}"
    return "is cut off or damaged. Use another copy."


def recognise(found: Mapping[str, Tensor], origin: Path, arch: str | None) -> Recognised:
    """The network whose keys and shapes are exactly these. With `arch`, feature layers need only be in its order."""
    tensors = dict(map(_plain_entry, found.items()))
    layers = sorted({key.rpartition(".")[0] for key in tensors}, key=_place)
    dense = [layer for layer in layers if layer.startswith("classifier") and f"{layer}.weight" in tensors]
    if not dense or any(tensors[f"{layer}.weight"].ndim != 2 for layer in dense):
        strange = next((key for key in tensors if not key.startswith("features.")), None)
        reason = f"{strange} has no place in one" if strange else "it has no classifier"
        raise PlainnetError(f"{origin} is not an AlexNet or a VGG: {reason}.")
    *hidden, classes = (len(tensors[f"{layer}.weight"]) for layer in dense)
    batch_norm = any(key.endswith(".running_mean") for key in tensors)

    nearest = (-1.0, "")
    for name, options in _candidates(arch, tuple(hidden), batch_norm):
        with torch.device("meta"):
            net = build(name, classes, **options.given())
        expected = net.state_dict()
        renamed = _rename(tensors, layers, net, features_by_order=arch is not None)
        counters = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")}
        renamed = counters | renamed  # old files lack them
        if (problem := first_mismatch(renamed, expected)) is None:
            return Recognised(name, options, classes, renamed, dense)
        agreeing = sum(key in renamed and renamed[key].shape == tensor.shape for key, tensor in expected.items())
        if (likeness := agreeing / len(expected | renamed)) > nearest[0]:
            nearest = (likeness, f"{name}: {problem}")
    raise PlainnetError(f"{origin} {'does not fit' if arch else 'fits no known network. The nearest is'} {nearest[1]}.")


def _plain_entry(entry: tuple[str, Tensor]) -> tuple[str, Tensor]:
    """Without the wrappers of DataParallel and torch.compile, and with timm's convolutional head made dense."""
    key, tensor = entry
    layer, _, part = re.sub(r"\b(module|_orig_mod)\.", "", key).rpartition(".")
    if layer in _TIMM_HEAD:
        return f"{_TIMM_HEAD[layer]}.{part}", tensor.flatten(1) if tensor.ndim == 4 else tensor
    return f"{layer}.{part}" if layer else part, tensor


def _place(layer: str) -> tuple[int, str]:
    return len(layer), layer  # puts features.10 after features.9


def _candidates(arch: str | None, hidden: tuple[int, ...], batch_norm: bool) -> Iterator[tuple[str, Options]]:
    """Those that need no change of batch norm come first, so that `vgg16_bn` goes by that name."""
    for name in (
        [arch] if arch else sorted(ARCHITECTURES, key=lambda name: ARCHITECTURES[name].batch_norm != batch_norm)
    ):
        base = find_architecture(name)
        name_decides = arch and base.size > LARGEST_SMALL_INPUT  # vgg16 is not vgg16_bn
        changes = {"batch_norm": base.batch_norm if name_decides else batch_norm, "dense": hidden}
        yield name, Options.from_keywords({key: value for key, value in changes.items() if value != getattr(base, key)})


def _rename(tensors: dict[str, Tensor], layers: list[str], net: Network, features_by_order: bool) -> dict[str, Tensor]:
    """Tools place dropout differently, so dense layers are matched by their order."""
    own = list(dict.fromkeys(key.rpartition(".")[0] for key in net.state_dict()))
    names: dict[str, str] = {}
    for prefix in ("classifier", "features") if features_by_order else ("classifier",):
        theirs, ours = ([layer for layer in side if layer.startswith(prefix)] for side in (layers, own))
        if len(theirs) == len(ours):
            names.update(zip(theirs, ours, strict=True))
    parts = {key: key.rpartition(".") for key in tensors}
    return {names.get(layer, layer) + dot + part: tensors[key] for key, (layer, dot, part) in parts.items()}

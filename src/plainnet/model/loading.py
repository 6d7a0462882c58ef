"""From what the user calls MODEL to a Model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from plainnet.arguments import type_checked
from plainnet.data import known
from plainnet.devices import choose_device
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.model.assumptions import ClassNames, assume, override, say_assumptions
from plainnet.model.checkpoints import read_pytorch_file, recognise
from plainnet.model.description import Description
from plainnet.model.file import (
    MODEL_FILE,
    check_checksum,
    check_tensors,
    is_safetensors,
    parse_record,
    read_safetensors,
)
from plainnet.model.model import Model
from plainnet.model.public import fetch_public_weights
from plainnet.nets.architectures import ARCHITECTURES, WITH_PUBLIC_WEIGHTS
from plainnet.runtime import advising_on_memory
from plainnet.tasks import TASKS
from plainnet.terminal import say

ModelSource = str | os.PathLike[str]


@type_checked()
def load(
    source: ModelSource,
    device: str = "cpu",
    *,
    arch: str | None = None,
    classes: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Model:
    """A run folder, a model file, another tool's checkpoint, or public weights by name, in evaluation mode.

    The keywords say what a checkpoint cannot. `classes` may also be a text file of names, or a data set that has them.
    """
    target = choose_device(device)
    with advising_on_memory("Close other programs, or use a smaller model."):
        return _read_model(source, *_find_file(source), target, arch, classes, mean, std)


def _read_model(
    source: ModelSource,
    path: Path,
    is_public: bool,
    target: torch.device,
    arch: str | None = None,
    classes: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Model:
    tensors, record = read_safetensors(path, is_public) if is_safetensors(path) else (read_pytorch_file(path), None)
    if record is None:
        recognised = recognise(tensors, path, os.fspath(source) if is_public else arch)
        tensors = recognised.tensors
        description = assume(recognised)
    elif re.match(r'\{"format_version": \d+, "history"', record):
        raise PlainnetError(f"{path} is a run's checkpoint, which only `plainnet resume` reads. Give the run's folder.")
    else:
        description = parse_record(record, Description, path)
    if arch not in (None, description.architecture):
        raise PlainnetError(f"{source} holds {description.architecture}, not {arch}. Leave out --arch.")
    description = override(description, classes, mean, std)

    net = description.empty_network()
    expected: dict[str, Tensor] = net.state_dict()
    check_tensors(tensors, expected, path, description.architecture)
    check_checksum(tensors, record, path)
    converted = {name: tensor.detach().to(target, expected[name].dtype) for name, tensor in tensors.items()}
    net.load_state_dict(converted, assign=True)
    if record is None and not is_public:
        say_assumptions(source, description)
    if (trained := description.provenance) and trained.epochs_done < trained.epochs_planned:
        say(f"{source} is unfinished: it has had {trained.epochs_done} of its {trained.epochs_planned} epochs.")
    stated = {name: getattr(description, name) for name in ("classes", "wnids", "preprocessing", "provenance")}
    return Model(net=net, task=TASKS[description.task], **stated)


def load_public(name: str) -> Model:
    """Even where a folder of the user's has that name."""
    return _read_model(name, fetch_public_weights(name), True, torch.device("cpu"))


def as_model(model: Model | ModelSource, device: str = "cpu") -> Model:
    return model if isinstance(model, Model) else load(model, device)


def own_model_file(source: ModelSource) -> Path | None:
    """The file that `source` names, directly or as a run folder."""
    path = user_path(source)
    if (path / MODEL_FILE).exists():
        return path / MODEL_FILE
    return path if path.is_file() else None


def _find_file(source: ModelSource) -> tuple[Path, bool]:
    """The file, and whether it holds public weights. The user's own file or run comes before a public name."""
    path = user_path(source)
    if own := own_model_file(source):
        return own, False
    if isinstance(source, str) and source in WITH_PUBLIC_WEIGHTS and not (path / known.RUN_MARKER).exists():
        return fetch_public_weights(source), True
    if path.is_dir():
        raise PlainnetError(f"{source} has no {MODEL_FILE}. Give a run folder that has finished an epoch.")
    problem = f"{source} has no public weights" if source in ARCHITECTURES else f"There is no model at '{source}'"
    raise PlainnetError(f"{problem}. Give a run folder, a model file or one of: {', '.join(WITH_PUBLIC_WEIGHTS)}.")

"""From what the user calls MODEL to a Model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from plainnet.arguments import type_checked
from plainnet.data import known
from plainnet.devices import choose_device
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.model import keras_files
from plainnet.model.assumptions import ClassNames, describe, override, say_assumptions
from plainnet.model.checkpoints import recognise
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
from plainnet.model.modules import recognise_module
from plainnet.model.public import fetch_public_weights
from plainnet.model.pytorch_files import Contents, read_pytorch_file
from plainnet.model.state_dicts import find_state_dict
from plainnet.nets.architectures import ARCHITECTURES, WITH_PUBLIC_WEIGHTS
from plainnet.runtime import advising_on_memory
from plainnet.tasks import TASKS
from plainnet.terminal import say, silenced

ModelSource = str | os.PathLike[str]
AnyModel = Model | nn.Module | ModelSource


@type_checked()
def load(
    source: ModelSource | nn.Module,
    device: str = "cpu",
    *,
    arch: str | None = None,
    classes: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool | None = None,
    key: str | None = None,
) -> Model:
    """A run folder, a model file, another tool's checkpoint, public weights by name, or a copy of a module of your own.

    The keywords say what a checkpoint cannot. `classes` may also be a text file of names, or a data set that has them.
    """
    target = choose_device(device)
    with advising_on_memory("Close other programs, or use a smaller model."):
        if isinstance(source, nn.Module):
            name = f"This {type(source).__name__}"
            facts = {fact: getattr(source, fact) for fact in ("class_to_idx", "classes") if hasattr(source, fact)}
            description, tensors, assumed = describe(
                recognise_module(source, arch), Contents({}, facts), name, classes, bgr
            )
        else:
            name = os.fspath(source)
            description, tensors, assumed = _read(name, *_find_file(source), arch, classes, bgr, key)
        if arch not in (None, description.architecture):
            raise PlainnetError(f"{name} holds {description.architecture}, not {arch}. Leave out --arch.")
        description = override(description, None, mean, std)
        given = ("mean " * (mean is not None) or "?", "std " * (std is not None) or "?")
        if assumed:
            say_assumptions(name, description, [each for each in assumed if not each.startswith(given)])
        return _as_model(name, description, tensors, target)


def _read(
    name: str,
    path: Path,
    is_public: bool,
    arch: str | None = None,
    classes: ClassNames | None = None,
    bgr: bool | None = None,
    key: str | None = None,
) -> tuple[Description, dict[str, Tensor], list[str]]:
    """With what has been assumed."""
    record = None
    if is_safetensors(path):
        tensors, record = read_safetensors(path, is_public)
        contents = Contents(tensors)
    else:
        with path.open("rb") as file:
            is_hdf5 = file.read(len(keras_files.SIGNATURE)) == keras_files.SIGNATURE
        contents = keras_files.read_keras_file(path) if is_hdf5 else read_pytorch_file(path)
    if record is None:
        recognised = recognise(find_state_dict(contents, path, key), path, name if is_public else arch)
        description, tensors, assumed = describe(recognised, contents, path, classes, bgr)
        return description, tensors, [] if is_public else assumed
    if re.match(r'\{"format_version": \d+, "history"', record):
        raise PlainnetError(f"{path} is a run's checkpoint, which only `plainnet resume` reads. Give the run's folder.")
    if bgr or key is not None:
        raise PlainnetError(f"{name} is plainnet's own model file, so it needs no --bgr or --key.")
    description = override(parse_record(record, Description, path), classes, None, None)
    check_tensors(tensors, description.empty_network().state_dict(), path, description.architecture)
    check_checksum(tensors, record, path)
    return description, tensors, []


def _as_model(name: str, description: Description, tensors: dict[str, Tensor], device: torch.device) -> Model:
    net = description.empty_network()
    expected: dict[str, Tensor] = net.state_dict()
    net.load_state_dict(
        {key: each.detach().to(device, expected[key].dtype) for key, each in tensors.items()}, assign=True
    )
    if (trained := description.provenance) and trained.epochs_done < trained.epochs_planned:
        say(f"{name} is unfinished: it has had {trained.epochs_done} of its {trained.epochs_planned} epochs.")
    stated = ("classes", "wnids", "preprocessing", "provenance", "unknown")
    return Model(net=net, task=TASKS[description.task], **{fact: getattr(description, fact) for fact in stated})


def load_public(name: str) -> Model:
    """Even where a folder of the user's has that name."""
    return _as_model(name, *_read(name, fetch_public_weights(name), True)[:2], torch.device("cpu"))


def as_model(model: AnyModel, device: str = "cpu", quiet: bool = False) -> Model:
    """A module stays on its own device."""
    if isinstance(model, nn.Module):
        device = str(next(model.parameters(), torch.empty(0)).device)
    with silenced(quiet):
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

"""From what the user calls MODEL to a Model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from plainnet.data import known
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.sources import locate, read_listing
from plainnet.errors import PlainnetError
from plainnet.model.checkpoints import Recognised, read_pytorch_file, recognise
from plainnet.model.file import MODEL_FILE, check_tensors, is_safetensors, parse_record, read_safetensors
from plainnet.model.model import Description, Model
from plainnet.model.public import fetch_public_weights
from plainnet.nets.architectures import ARCHITECTURES, LARGEST_SMALL_INPUT, WITH_PUBLIC_WEIGHTS, find_architecture
from plainnet.nets.builder import build
from plainnet.runtime import choose_device
from plainnet.terminal import abridged, say

ModelSource = str | os.PathLike[str]

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CIFAR_MEAN = (0.4914, 0.4822, 0.4465)


def load(
    source: ModelSource,
    device: str = "cpu",
    *,
    arch: str | None = None,
    classes: Sequence[str] | str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Model:
    """A run folder, a model file, another tool's checkpoint, or public weights by name, in evaluation mode.

    The keywords say what a checkpoint cannot. `classes` may also be a text file of names, or a data set that has them.
    """
    target = choose_device(device)
    return _read_model(source, *_find_file(source), target, arch, classes, mean, std)


def _read_model(
    source: ModelSource,
    path: Path,
    is_public: bool,
    target: torch.device,
    arch: str | None = None,
    classes: Sequence[str] | str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Model:
    tensors, record = read_safetensors(path, is_public) if is_safetensors(path) else (read_pytorch_file(path), None)
    if record is None:
        recognised = recognise(tensors, path, os.fspath(source) if is_public else arch)
        tensors, description = recognised.tensors, _assume(recognised)
    else:
        description = parse_record(record, Description, path)
    if arch not in (None, description.architecture):
        raise PlainnetError(f"{source} holds {description.architecture}, not {arch}. Leave out --arch.")
    description = _override(description, classes, mean, std)

    with torch.device("meta"):
        net = build(description.architecture, len(description.classes), **description.options.given())
    expected: dict[str, Tensor] = net.state_dict()
    check_tensors(tensors, expected, path, description.architecture)
    converted = {name: tensor.detach().to(target, expected[name].dtype) for name, tensor in tensors.items()}
    net.load_state_dict(converted, assign=True)
    if record is None and not is_public:
        _say_assumptions(source, description)
    if (trained := description.provenance) and trained.epochs_done < trained.epochs_planned:
        say(f"{source} is unfinished: it has had {trained.epochs_done} of its {trained.epochs_planned} epochs.")
    return Model(net=net.eval(), **vars(description))


def load_public(name: str) -> Model:
    """Even where a folder of the user's has that name."""
    return _read_model(name, fetch_public_weights(name), True, torch.device("cpu"))


def as_model(model: Model | ModelSource, device: str = "cpu") -> Model:
    return model if isinstance(model, Model) else load(model, device)


def own_model_file(source: ModelSource) -> Path | None:
    """The file that `source` names, directly or as a run folder."""
    path = Path(source).expanduser()
    if (path / MODEL_FILE).exists():
        return path / MODEL_FILE
    return path if path.is_file() else None


def _find_file(source: ModelSource) -> tuple[Path, bool]:
    """The file, and whether it holds public weights. The user's own file or run comes before a public name."""
    path = Path(source).expanduser()
    if own := own_model_file(source):
        return own, False
    if isinstance(source, str) and source in WITH_PUBLIC_WEIGHTS and not (path / known.RUN_MARKER).exists():
        return fetch_public_weights(source), True
    if path.is_dir():
        raise PlainnetError(f"{source} has no {MODEL_FILE}. Give a run folder that has finished an epoch.")
    problem = f"{source} has no public weights" if source in ARCHITECTURES else f"There is no model at '{source}'"
    raise PlainnetError(f"{problem}. Give a run folder, a model file or one of: {', '.join(WITH_PUBLIC_WEIGHTS)}.")


def _assume(file: Recognised) -> Description:
    """The preprocessing and classes of the best-known tool that writes this layout."""
    size = find_architecture(file.architecture).size
    is_small, (mean, std) = size <= LARGEST_SMALL_INPUT, _IMAGENET
    if is_small and file.dense_keys[0] != "classifier.1":  # which is chengyangfu's, who keeps ImageNet's figures
        is_huyvnphans = file.options.dense == (4096, 4096)
        mean, std = _CIFAR_MEAN, (0.2471, 0.2435, 0.2616) if is_huyvnphans else (0.2023, 0.1994, 0.2010)
    classes, wnids = [str(index) for index in range(file.classes)], None
    if file.classes == 1000:
        classes, wnids = list(known.imagenet_classes().values()), list(known.imagenet_classes())
    elif file.classes == 10 and is_small:
        classes = list(known.CIFAR10_CLASSES)
    return Description(
        architecture=file.architecture,
        options=file.options,
        classes=classes,
        wnids=wnids,
        preprocessing=Preprocessing(size=size, scales=None if is_small else (256, 256), mean=mean, std=std),
    )


def _override(
    description: Description,
    classes: Sequence[str] | str | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Description:
    figures = {name: tuple(values) for name, values in (("mean", mean), ("std", std)) if values is not None}
    description = replace(description, preprocessing=replace(description.preprocessing, **figures))  # type: ignore[arg-type]
    if classes is None:
        return description
    names = _class_names(classes) if isinstance(classes, str | os.PathLike) else [str(name) for name in classes]
    if len(set(names)) != len(names) or len(names) != len(description.classes):
        given = f"{len(set(names))} different names ({abridged(names)})"
        raise PlainnetError(f"The model has {len(description.classes)} classes, but classes gives {given}.")
    return replace(description, classes=names, wnids=None)


def _class_names(source: str) -> list[str]:
    """From names with commas between them, a text file with one on each line, or a data set."""
    if isinstance(source, str) and "," in source and not os.path.exists(source):  # noqa: PTH110  # any length is safe
        return [name.strip() for name in source.split(",")]
    if Path(source).suffix.lower() != ".txt":
        return list(read_listing(locate(source)).classes)
    try:
        return [line.strip() for line in Path(source).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise PlainnetError(f"Cannot read class names from {source} ({error}).") from error


def _say_assumptions(source: ModelSource, description: Description) -> None:
    preprocessing = description.preprocessing
    say(
        f"{source} is read as {description.architecture}. It does not state its preprocessing or classes, so these "
        f"are assumed: {preprocessing.describe()}; mean {preprocessing.mean}; std {preprocessing.std}; "
        f"classes {abridged(description.classes)}. Change them with --arch, --mean, --std and --classes."
    )

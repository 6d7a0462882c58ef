"""The classes and preprocessing that a checkpoint does not state: what is assumed, and what the user says instead."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plainnet.data import known
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.sources import locate, read_listing
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.model.checkpoints import Recognised
from plainnet.model.description import Description
from plainnet.model.pytorch_files import Contents
from plainnet.nets.architectures import LARGEST_SMALL_INPUT
from plainnet.nets.layers import input_channels
from plainnet.nets.options import vary
from plainnet.terminal import abridged, say

ClassNames = Sequence[str | int] | str | os.PathLike[str]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GREY_IMAGENET = (0.449,) * 3, (0.226,) * 3
_CAFFE = (123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,) * 3
_CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
_CIFAR100 = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
_JOHNSONS_HEAD = ["classifier.1", "classifier.4", "classifier.6"]  # of his VGGs, converted from Caffe
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "classes", "class_names")


def describe(
    file: Recognised, contents: Contents, origin: object, classes: ClassNames | None, bgr: bool | None
) -> tuple[Description, dict[str, Tensor], list[str]]:
    """With the tensors, and what has had to be assumed: the ways of the best-known tool that writes this layout."""
    size = vary(file.architecture, file.options).size
    is_small = size <= LARGEST_SMALL_INPUT
    outputs = file.layers[-1].arguments["out_features"]
    tensors = dict(file.tensors)
    layers = list(file.layers)
    is_johnsons = file.architecture in ("vgg16", "vgg19") and file.dense_keys == _JOHNSONS_HEAD
    is_bgr = (is_johnsons or contents.facts.get("bgr") is True) if bgr is None else bgr
    if is_bgr:
        tensors[f"{layers[0].path}.weight"] = tensors[f"{layers[0].path}.weight"].flip(1)
    usual = _CAFFE if is_bgr else _usual_figures(file, is_small, outputs)
    stated = [None if is_bgr else _stated_figures(contents, name) for name in ("mean", "std")]
    mean, std = stated if all(stated) else usual
    preprocessing = Preprocessing(size=size, scales=None if is_small else (256, 256), mean=mean, std=std)  # type: ignore[arg-type]
    assumed = [preprocessing.describe(), *["blue, green and red in 0..255"] * is_bgr]
    assumed += [] if all(stated) or is_bgr else [f"mean {mean}", f"std {std}"]

    names = None if classes is None else _given_classes(classes, outputs)
    names = names or _stated_classes(contents.facts, origin, outputs)
    if not file.dense_keys:
        names = None
    elif outputs == 1 and len(names or ()) == 2:  # a sigmoid of z is the softmax of 0 and z
        for key in (key for key in tensors if key.rpartition(".")[0] == layers[-1].path):
            tensors[key] = torch.cat([torch.zeros_like(tensors[key]), tensors[key]])
        layers[-1] = replace(layers[-1], arguments=layers[-1].arguments | {"out_features": 2})
    elif names is None and (outputs == 1000 or (outputs == 10 and is_small)):  # in every tool's order
        names = list(known.CIFAR10_CLASSES if outputs == 10 else known.imagenet_classes())
        assumed.append(f"classes {abridged(known.name_classes(names)[0])}")
    labels, wnids = known.name_classes(names or list(map(str, range(outputs))))
    description = Description(
        architecture=file.architecture,
        options=file.options,
        layers=layers,
        task="regression" if names and len(names) == 1 else "classes",
        classes=labels,
        wnids=wnids,
        preprocessing=preprocessing,
        unknown=None if names else "head" if not file.dense_keys else "output" if outputs == 1 else "order",
    )
    return description, tensors, assumed


def _usual_figures(file: Recognised, is_small: bool, outputs: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if input_channels(file.layers) == 1:
        return _GREY_IMAGENET
    if not is_small or file.dense_keys[:1] == ["classifier.1"]:  # which is chengyangfu's, who keeps ImageNet's figures
        return IMAGENET
    if outputs == 100:
        return _CIFAR100
    is_huyvnphans = file.options.dense == (4096, 4096)
    return _CIFAR_MEAN, (0.2471, 0.2435, 0.2616) if is_huyvnphans else (0.2023, 0.1994, 0.2010)


def _stated_figures(contents: Contents, name: str) -> tuple[float, ...] | None:
    """For red, green and blue in 0..1, if the file gives just one set by this name."""
    found = set()
    for key, value in (contents.facts | contents.tensors).items():
        if key.rpartition(".")[2] == name:
            values = value.flatten().tolist() if isinstance(value, Tensor) and value.numel() <= 3 else value
            is_fit = isinstance(values, list | tuple) and len(values) in (1, 3)
            if is_fit and all(type(each) in (int, float) and 0 <= each <= 1 for each in values):
                found.add(tuple(map(float, values)) * (3 // len(values)))
    return found.pop() if len(found) == 1 else None


def _stated_classes(facts: Mapping[str, Any], origin: object, outputs: int) -> list[str] | None:
    for key, value in facts.items():
        if key.rpartition(".")[2] not in _CLASS_KEYS or not isinstance(value, dict | list | tuple) or not value:
            continue
        pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
        pairs = [(index, name) for name, index in pairs] if key.endswith("to_idx") else pairs
        if all(isinstance(part, str | int) for pair in pairs for part in pair):
            names = {str(index): str(name) for index, name in pairs}
            listed = [names.get(str(index)) for index in range(len(pairs))]
            if (
                None in listed
                or len(set(listed)) < len(listed)
                or len(listed) not in (outputs, 2 if outputs == 1 else 0)
            ):
                raise PlainnetError(
                    f"In {origin}, {key} does not name its {outputs} outputs. Name them with --classes."
                )
            return list(map(str, listed))
    return None


def _given_classes(classes: ClassNames, outputs: int) -> list[str]:
    is_one_name = outputs == 1 and isinstance(classes, str) and "," not in classes and not os.path.exists(classes)  # noqa: PTH110
    names = list(
        map(
            str,
            [classes] if is_one_name else _class_names(classes) if isinstance(classes, str | os.PathLike) else classes,
        )
    )
    if len(set(names)) != len(names) or len(names) not in (outputs, 2 if outputs == 1 else -1):
        raise PlainnetError(
            f"The model has {outputs} classes, but classes gives {len(set(names))} different names ({abridged(names)})."
        )
    return names


def override(
    description: Description, classes: ClassNames | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Description:
    """One figure stands for all three colours."""
    given = {name: values for name, values in (("mean", mean), ("std", std)) if values is not None}
    figures: Any = {name: tuple(values) * (3 if len(values) == 1 else 1) for name, values in given.items()}
    description = replace(description, preprocessing=replace(description.preprocessing, **figures))
    if classes is None:
        return description
    if len(names := _given_classes(classes, len(description.classes))) != len(description.classes):
        raise PlainnetError(
            "The model has one output. To read it as a sigmoid, give its first checkpoint these classes."
        )
    return replace(
        description, classes=names, wnids=None, unknown=None if description.unknown == "order" else description.unknown
    )


def _class_names(source: str | os.PathLike[str]) -> list[str]:
    """From names with commas between them, a text file with one on each line, or a data set."""
    if isinstance(source, str) and "," in source and not os.path.exists(source):  # noqa: PTH110  # any length is safe
        return [name.strip() for name in source.split(",")]
    if Path(source).suffix.lower() != ".txt":
        return list(read_listing(locate(source)).classes)
    try:
        return [line.strip() for line in user_path(source).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise PlainnetError(f"Cannot read class names from {source} ({error}).") from error


def say_assumptions(source: object, description: Description, assumed: list[str]) -> None:
    numbered = ["classes that are only numbered"] * (description.unknown == "order")
    say(
        f"{source} is read as {description.architecture}. It does not state these, so they are assumed: "
        f"{'; '.join(assumed + numbered)}. Change them with --arch, --mean, --std, --bgr and --classes."
    )

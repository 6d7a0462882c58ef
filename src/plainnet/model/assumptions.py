"""The classes and preprocessing that a checkpoint does not state: what is assumed, and what the user says instead."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from plainnet.data import known
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.sources import locate, read_listing
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.model.checkpoints import Recognised
from plainnet.model.description import Description
from plainnet.nets.architectures import LARGEST_SMALL_INPUT, find_architecture
from plainnet.nets.layers import unroll
from plainnet.nets.options import vary
from plainnet.terminal import abridged, say

ClassNames = Sequence[str | int] | str | os.PathLike[str]
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CIFAR_MEAN = (0.4914, 0.4822, 0.4465)


def assume(file: Recognised) -> Description:
    """The preprocessing and classes of the best-known tool that writes this layout."""
    size = find_architecture(file.architecture).size
    is_small = size <= LARGEST_SMALL_INPUT
    (mean, std) = _IMAGENET
    if is_small and file.dense_keys[0] != "classifier.1":  # which is chengyangfu's, who keeps ImageNet's figures
        is_huyvnphans = file.options.dense == (4096, 4096)
        mean = _CIFAR_MEAN
        std = (0.2471, 0.2435, 0.2616) if is_huyvnphans else (0.2023, 0.1994, 0.2010)
    classes = [str(index) for index in range(file.classes)]
    wnids = None
    if file.classes == 1000:
        classes = list(known.imagenet_classes().values())
        wnids = list(known.imagenet_classes())
    elif file.classes == 10 and is_small:
        classes = list(known.CIFAR10_CLASSES)
    return Description(
        architecture=file.architecture,
        options=file.options,
        layers=unroll(vary(file.architecture, file.options), file.classes),
        classes=classes,
        wnids=wnids,
        preprocessing=Preprocessing(size=size, scales=None if is_small else (256, 256), mean=mean, std=std),
    )


def override(
    description: Description,
    classes: ClassNames | None,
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


def say_assumptions(source: object, description: Description) -> None:
    preprocessing = description.preprocessing
    say(
        f"{source} is read as {description.architecture}. It does not state its preprocessing or classes, so these "
        f"are assumed: {preprocessing.describe()}; mean {preprocessing.mean}; std {preprocessing.std}; "
        f"classes {abridged(description.classes)}. Change them with --arch, --mean, --std and --classes."
    )

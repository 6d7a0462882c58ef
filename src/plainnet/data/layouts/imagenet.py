"""ImageNet's flat validation folder, with whichever of the usual files labels it."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from plainnet.data.images import name_of
from plainnet.data.known import imagenet_classes
from plainnet.data.tree import File, Tree, content_of, read_tree
from plainnet.errors import PlainnetError

_PHOTO = re.compile(r"ILSVRC2012_val_(\d{8})\.jpe?g", re.IGNORECASE)
_DEVKIT = "ILSVRC2012_devkit_t12"
_FOLDERS_UP = 4  # from ILSVRC/Data/CLS-LOC/val to Kaggle's table
_LIST_SYNSETS = """
import io, sys, scipy.io
for synset in scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read()), squeeze_me=True)["synsets"]:
    print(int(synset["ILSVRC2012_ID"]), synset["WNID"])
"""
_SECONDS_FOR_SYNSETS = 60
Labels = dict[int, str]
"""The wnid for each photo's number."""


def in_class_folders(tree: Tree, origin: Path) -> Tree | None:
    """The photos as they would lie in train/WNID and val/WNID. None unless a flat folder has labels."""
    wnids = imagenet_classes()
    by_class = {parts: file for parts, file in tree.items() if len(parts) > 1 and parts[-2] in wnids}
    flat = {int(m[1]): parts for parts in tree if (m := _PHOTO.fullmatch(parts[-1])) and parts not in by_class}
    if not flat or any(_PHOTO.fullmatch(parts[-1]) for parts in by_class):
        return None
    source, labels = _read_labels(tree, origin)
    if not labels and not by_class:
        return None
    if unlabelled := [number for number in flat if labels.get(number) not in wnids]:
        photo = name_of(tree[flat[unlabelled[0]]])
        cure = f"Put one of these beside its folder: {_DEVKIT}, {', '.join(list(_READERS)[:-1])}."
        raise PlainnetError(
            f"{source} gives no ImageNet class for {photo}." if labels else f"{photo} has no label. {cure}"
        )
    training = {("train", *parts[-2:]): file for parts, file in by_class.items() if not parts[-1].endswith(".xml")}
    return dict(sorted((training | {("val", labels[n], parts[-1]): tree[parts] for n, parts in flat.items()}).items()))


def _read_labels(tree: Tree, origin: Path) -> tuple[str, Labels]:
    """From the data's own files, or else those in the folders around it."""
    wanted = (*_READERS, "meta.mat", f"{_DEVKIT}.tar.gz")
    around = (folder / inner for folder in origin.parents[:_FOLDERS_UP][::-1] for inner in ("", f"{_DEVKIT}/data"))
    files: dict[str, File] = {name: path for folder in around for name in wanted if (path := folder / name).is_file()}
    files |= {parts[-1]: file for parts, file in tree.items() if parts[-1] in wanted}
    if isinstance(devkit := files.get(wanted[-1]), Path):
        files |= {parts[-1]: file for parts, file in read_tree(devkit).items()}
    for name in (name for name in _READERS if name in files):
        try:
            if labels := _READERS[name](content_of(files[name]).decode("utf-8-sig"), files):
                return name_of(files[name]), labels
        except (ValueError, LookupError) as error:
            raise PlainnetError(f"Cannot read the labels in {name_of(files[name])}: {error}.") from error
    return "", {}


def _kaggles(text: str, files: dict[str, File]) -> Labels:
    return {int(number): wnid for number, wnid in re.findall(r"_val_(\d{8})\W+(n\d{8})", text)}


def _tensorflows(text: str, files: dict[str, File]) -> Labels:
    return dict(enumerate(text.split(), start=1))


def _caffes(text: str, files: dict[str, File]) -> Labels:
    """Kaggle has a val.txt too, which only numbers its lines. Its names have no suffix."""
    wnids = list(imagenet_classes())
    return {int(number): wnids[int(index)] for number, index in re.findall(r"_val_(\d{8})\.JPEG\s+(\d+)", text)}


def _devkits(text: str, files: dict[str, File]) -> Labels:
    """Its ids are in an order of its own, which only meta.mat gives."""
    if "meta.mat" not in files:
        raise ValueError("its numbers mean nothing without the devkit's meta.mat. Put that beside it")
    try:  # in a process of its own, since a damaged file can crash SciPy's reader
        command = [sys.executable, "-P", "-c", _LIST_SYNSETS]
        content = content_of(files["meta.mat"])
        listed = subprocess.run(command, input=content, capture_output=True, check=True, timeout=_SECONDS_FOR_SYNSETS)
    except subprocess.SubprocessError as error:
        raise ValueError("meta.mat does not list the synsets as the devkit's does") from error
    wnids = {int(number): wnid for number, wnid in map(str.split, listed.stdout.decode().splitlines())}
    return {number: wnids.get(int(word), "") for number, word in enumerate(text.split(), start=1)}


_READERS: dict[str, Callable[[str, dict[str, File]], Labels]] = {
    "LOC_val_solution.csv": _kaggles,
    "imagenet_2012_validation_synset_labels.txt": _tensorflows,
    "val.txt": _caffes,
    "ILSVRC2012_validation_ground_truth.txt": _devkits,
}

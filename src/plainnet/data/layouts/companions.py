"""The files that lie among a data set's images but are not part of it: masks, archives and plainnet's own outputs."""

import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from plainnet.data.dataset import Finding, finding
from plainnet.data.images import is_image, name_of, open_image
from plainnet.data.known import RUN_MARKER
from plainnet.data.layouts import table
from plainnet.data.layouts.lookup import Files, fold
from plainnet.data.tree import File, Tree
from plainnet.errors import PlainnetError
from plainnet.outputs import is_ours

_MASK_WORDS = (
    r"(masks?|seg|segmentations?|gt|ground[ _-]?truths?|labels?|lesions?|annotations?|trimaps?|roi|superpixels)"
)
_MASK_ENDING = re.compile(r"(.+?)[ _.-](ground[ _-]truth|[a-z]+)(?:[ _-]?\d+)?")
_MASK_FOLDER = re.compile(rf"(?:^|[^a-z]){_MASK_WORDS}(?:$|[^a-z])")
_OUR_PICTURES = (".gradcam.png", "comparison.png")
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar")
_MOST_TABLES_AT_ONE_DEPTH = 40  # more are notes on single images or classes
_SUSPECTS_OPENED = 12


def sort_files(tree: Tree) -> tuple[Files, Files, list[Finding]]:
    """The images, the files that may be tables, and what is left out."""
    runs = {parts[:-1] for parts in tree if parts[-1] == RUN_MARKER and (*parts[:-1], "splits.json") in tree}
    images: Files = {}
    tables: dict[tuple[int, str], Files] = defaultdict(dict)
    left: dict[str, list[str]] = defaultdict(list)
    for parts, file in tree.items():
        name = parts[-1].lower()
        if (runs and parts[:-1] in runs) or (name.endswith((*_OUR_PICTURES, ".csv")) and _is_ours(file)):
            left["Written by plainnet, and so left out"].append(name_of(file))
        elif name.endswith(table.SUFFIXES):
            if not name.startswith("~$") and "submission" not in name:
                tables[len(parts), name.rpartition(".")[2]]["/".join(parts)] = file
        elif name.endswith(_ARCHIVES):
            left["Archives, which are not opened unless they are given as DATA"].append(name_of(file))
        elif name.endswith((".npy", ".npz", ".h5", ".hdf5", ".nii")):
            left["Arrays, which are not read from a folder of images"].append(name_of(file))
        elif is_image(file):
            images["/".join(parts)] = file
    if masks := _find_masks(images):
        left["Masks of other images, and so left out"] = [name_of(images.pop(key)) for key in masks]
    few = {
        key: file
        for _, own in sorted(tables.items())
        if len(own) <= _MOST_TABLES_AT_ONE_DEPTH
        for key, file in own.items()
    }
    return images, few, [finding("left out", what, files, "file") for what, files in left.items()]


def _is_ours(file: File) -> bool:
    return isinstance(file, Path) and file.is_file() and is_ours(file, file.suffix.lower())


def _find_masks(images: Files) -> list[str]:
    """An image is suspected if another has its stem, and the suspects of one kind are judged together by a few."""
    by_stem = defaultdict(list)
    for key in images:
        by_stem[fold(key[key.rfind("/") + 1 :].rsplit(".", 1)[0])].append(key)
    suspects: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for stem, keys in by_stem.items():
        if (ending := _MASK_ENDING.fullmatch(stem)) and ending[1] in by_stem:
            suspects[f"_{ending[2]}"] += [(key, by_stem[ending[1]][0]) for key in keys]
        elif len(keys) > 1:
            folders = defaultdict(list)
            for key in keys:
                folders[posixpath.dirname(key)].append(key)
            plain = next((own[0] for folder, own in folders.items() if not _MASK_FOLDER.search(folder.lower())), None)
            for folder, own in folders.items():
                if plain and (word := _MASK_FOLDER.search(folder.lower())):
                    suspects[word[1]] += [(key, plain) for key in own]
                elif len(own) == 2:
                    suspects[posixpath.splitext(own[0])[1]].append((own[0], own[1]))
                    suspects[posixpath.splitext(own[1])[1]].append((own[1], own[0]))
    is_for_masks = {
        folder: _MASK_FOLDER.search(posixpath.basename(folder).lower())
        for folder in set(map(posixpath.dirname, images))
    }
    if any(is_for_masks.values()) and (
        plain := next((key for key in images if not is_for_masks[posixpath.dirname(key)]), None)
    ):
        for key in images:
            if word := is_for_masks[posixpath.dirname(key)]:
                suspects[f"{word[1]}/"].append((key, plain))
    masks = []
    for kind, pairs in suspects.items():
        some = pairs[:: -(-len(pairs) // _SUSPECTS_OPENED)]
        if kind.startswith("_mask") or 2 * sum(
            _flatness(images[a]) > max(0.7, _flatness(images[b]) + 0.1) for a, b in some
        ) > len(some):
            masks += [mask for mask, _ in pairs]
    return list(dict.fromkeys(masks))


def _flatness(file: File) -> float:
    """The share of its pixels that have one of its eight commonest greys."""
    with suppress(PlainnetError):
        pixels = np.asarray(open_image(file, scale=256).convert("L"))
        commonest = np.sort(np.bincount(pixels.ravel()))[-8:]
        return float(commonest.sum() / pixels.size)
    return 0.0

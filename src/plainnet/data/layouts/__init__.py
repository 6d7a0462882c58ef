"""One reader for each way that labelled images are laid out in files."""

import posixpath
from pathlib import Path

from plainnet.data.dataset import Listing
from plainnet.data.layouts import cifar, folders, idx, imagenet, parquet, table
from plainnet.data.tree import Tree
from plainnet.errors import PlainnetError


def read_layout(tree: Tree, origin: Path) -> Listing:
    """Packed layouts are known by their file names, at any depth. Then come class folders, and a label table."""
    if photos := imagenet.in_class_folders(tree, origin):
        return folders.read(photos, origin)
    found = {
        parts[:-1]: layout
        for layout in (parquet, idx, cifar)
        for parts in tree
        if layout.FILE_NAME.fullmatch(parts[-1])
    }
    if len(found) > 1:
        places = ", ".join(str(origin.joinpath(*folder)) for folder in found)
        raise PlainnetError(f"{origin} holds more than one data set. Give one of: {places}.")
    if not found:
        return _read_loose_images(tree, origin)
    folder, layout = found.popitem()
    return layout.read({parts[-1]: file for parts, file in tree.items() if parts[:-1] == folder})


def _read_loose_images(tree: Tree, origin: Path) -> Listing:
    """Class folders, unless they give no labels and there is a table at the top that does."""
    try:
        listing = folders.read(tree, origin)
    except PlainnetError:
        if labelled := _read_own_table(tree, origin):
            return labelled
        raise
    return listing if len(listing.classes) > 1 else _read_own_table(tree, origin) or listing


def _read_own_table(tree: Tree, origin: Path) -> Listing | None:
    top = min(map(len, tree), default=0)
    tables = [parts for parts, file in tree.items() if len(parts) == top and table.is_label_table(file)]
    if len(tables) > 1:
        raise PlainnetError(
            f"{origin} holds several label tables ({tables[0][-1]}, {tables[1][-1]}). Give one of them."
        )
    if not tables:
        return None
    folder = tables[0][:-1]
    return table.read(
        tree[tables[0]], lambda path: tree.get(tuple(posixpath.normpath("/".join((*folder, path))).split("/")))
    )

"""One reader for each way that labelled images are laid out in files."""

from pathlib import Path

from plainnet.data.dataset import Dataset
from plainnet.data.layouts import cifar, folders, idx, parquet
from plainnet.data.tree import Tree
from plainnet.errors import PlainnetError


def read_layout(tree: Tree, origin: Path) -> Dataset:
    """Packed layouts are known by their file names, at any depth. Anything else is taken for class folders."""
    found = {
        path.parent: layout
        for layout in (parquet, idx, cifar)
        for path in tree
        if layout.FILE_NAME.fullmatch(path.name)
    }
    if len(found) > 1:
        places = ", ".join(str(origin / folder) for folder in found)
        raise PlainnetError(f"{origin} holds more than one data set. Give one of: {places}.")
    if not found:
        return folders.read(tree, origin)
    folder, layout = found.popitem()
    return layout.read({path.name: file for path, file in tree.items() if path.parent == folder})

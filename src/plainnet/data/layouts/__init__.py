"""One reader for each way that labelled images are laid out in files."""

from dataclasses import replace
from pathlib import Path

from plainnet.data.dataset import Listing, finding
from plainnet.data.images import name_of
from plainnet.data.layouts import arrays, cifar, idx, imagenet, loose, parquet, table
from plainnet.data.layouts.lookup import has_image_suffix
from plainnet.data.reading import Reading
from plainnet.data.tree import Tree, read_tree
from plainnet.errors import PlainnetError


def read_layout(path: Path, reading: Reading) -> Listing:
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".npz":
        return arrays.read_npz(path, str(path), reading)
    if suffix == ".parquet" and (shards := parquet.find_shards({(path.name,): path})):
        return parquet.read(shards, path, reading, is_alone=True)
    if suffix in table.SUFFIXES:
        return loose.read_table_file(path, reading)
    listing = _read_tree(read_tree(path, hidden := list[str]()), path, reading)
    passed = [finding("left out", "Hidden, and so left out", hidden, "folder")] if hidden else []
    return replace(listing, findings=listing.findings + passed)


def _read_tree(tree: Tree, origin: Path, reading: Reading) -> Listing:
    """Packed layouts are known by their files, at any depth. All else is loose images."""
    if photos := imagenet.in_class_folders(tree, origin):
        return loose.read(photos, origin, reading)
    others = {parts: file for parts, file in tree.items() if not has_image_suffix(parts[-1])}
    found = {parts[:-1]: layout for layout in (idx, cifar) for parts in others if layout.FILE_NAME.fullmatch(parts[-1])}
    shards = parquet.find_shards(others)
    packs = [parts for parts in others if parts[-1].lower().endswith(".npz")] if len(others) > len(tree) - 10 else []
    places = [*found, *packs, *[parts[:-1] for parts in shards][:1]]
    if len(places) > 1:
        names = ", ".join(str(origin.joinpath(*parts)) for parts in places[:10])
        raise PlainnetError(f"{origin} holds more than one data set. Give one of: {names}.")
    if shards:
        return parquet.read(shards, origin, reading, is_alone=len(tree) == 1)
    if packs:
        return arrays.read_npz(tree[packs[0]], name_of(tree[packs[0]]), reading)
    if not found:
        return loose.read(tree, origin, reading)
    folder, layout = found.popitem()
    return layout.read({parts[-1]: file for parts, file in others.items() if parts[:-1] == folder})

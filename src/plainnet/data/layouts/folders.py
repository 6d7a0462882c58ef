"""A folder for each class, optionally inside train, validation and test folders."""

import unicodedata
from dataclasses import replace
from pathlib import Path

from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Listing, Sample, Skipped, list_named
from plainnet.data.images import is_image, name_of
from plainnet.data.tree import Tree
from plainnet.errors import PlainnetError


def read(tree: Tree, origin: Path) -> Listing:
    images = {parts: file for parts, file in tree.items() if is_image(file)}
    if not images:
        raise PlainnetError(
            f"{origin} holds no images. Give class folders, a label table, or CIFAR, IDX or parquet files."
        )
    depth = _wrapping_depth({parts[:-1] for parts in images})
    folders = {parts[depth:-1] for parts in images} - {()}
    split_folders = {names[0] for names in folders if names[0].lower() in SPLIT_SPELLINGS}
    has_splits = any(len(names) > 1 and names[0] in split_folders for names in folders)
    if has_splits and (strays := {names[0] for names in folders} - split_folders):
        raise PlainnetError(
            f"In {origin}, {min(strays)!r} is beside the splits but is not train, val or test. Move it."
        )

    entries: list[tuple[Sample, str, str]] = []
    skipped = []
    for parts, file in images.items():
        names = parts[depth:-1]
        if len(names) <= has_splits:
            skipped.append(Skipped(name_of(file), "it is not in a class folder"))
        else:
            label = unicodedata.normalize("NFC", names[has_splits])  # macOS spells accents in two code points
            entries.append((file, label, SPLIT_SPELLINGS[names[0].lower()] if has_splits else UNSPLIT))
    if not entries or (split_folders and not has_splits and split_folders == {names[0] for names in folders}):
        first = name_of(next(iter(images.values())))
        raise PlainnetError(f"{first} is not in a class folder. Give each class a folder, or list them in a table.")
    return replace(list_named(entries), skipped=skipped)


def _wrapping_depth(folders: set[tuple[str, ...]]) -> int:
    """How many folders merely wrap the data: they are alone, hold other folders, and are not a split."""
    depth = 0
    while len(names := {path[depth] for path in folders if len(path) > depth}) == 1:
        below = {path[depth + 1] for path in folders if len(path) > depth + 1}
        has_own_images = any(len(path) == depth + 1 for path in folders)
        if names.pop().lower() in SPLIT_SPELLINGS or len(below) <= has_own_images:
            break
        depth += 1
    return depth

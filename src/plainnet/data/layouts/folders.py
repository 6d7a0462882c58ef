"""A folder for each class, optionally inside train, validation and test folders."""

import unicodedata
from pathlib import Path

from plainnet.data.dataset import SPLIT_SPELLINGS, UNSPLIT, Dataset, Part, join_parts
from plainnet.data.images import IMAGE_SUFFIXES
from plainnet.data.tree import File, Tree, name_of
from plainnet.errors import PlainnetError


def read(tree: Tree, origin: Path) -> Dataset:
    images = {path.parts: file for path, file in tree.items() if path.suffix.lower() in IMAGE_SUFFIXES}
    if not images:
        raise PlainnetError(
            f"{origin} holds no images. Give class folders, CIFAR, IDX or parquet files, or an archive or table itself."
        )
    depth = _wrapping_depth(list(images))
    tops = {parts[depth] for parts in images if len(parts) > depth + 1}
    split_folders = {top for top in tops if top.lower() in SPLIT_SPELLINGS}
    has_splits = any(len(parts) > depth + 2 and parts[depth] in split_folders for parts in images)
    if has_splits and tops != split_folders:
        stray = min(tops - split_folders)
        raise PlainnetError(f"In {origin}, {stray!r} is beside the splits but is not train, val or test. Move it.")

    groups: dict[tuple[str, str], list[File]] = {}
    for parts, file in images.items():
        folders = parts[depth:-1]
        if len(folders) < 1 + has_splits:
            raise PlainnetError(f"{name_of(file)} is not in a class folder. Move it into the folder of its class.")
        split = SPLIT_SPELLINGS[folders[0].lower()] if has_splits else UNSPLIT
        name = unicodedata.normalize("NFC", folders[has_splits])  # macOS spells accents in two code points
        groups.setdefault((split, name), []).append(file)
    labels = {name: label for label, name in enumerate(sorted({name for _, name in groups}))}
    found = [Part(name, split, files, [labels[name]] * len(files)) for (split, name), files in groups.items()]
    return join_parts(list(labels), found)


def _wrapping_depth(paths: list[tuple[str, ...]]) -> int:
    """How many folders merely wrap the data: they hold everything, and are neither a class nor a split."""
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == paths[0][depth] for parts in paths):
        if paths[0][depth].lower() in SPLIT_SPELLINGS:
            break
        depth += 1
    return depth

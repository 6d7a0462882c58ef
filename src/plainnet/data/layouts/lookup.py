"""Find the file that a table's cell names: by its path from the table, or else by its ending, name or stem."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from plainnet.data.images import IMAGE_SUFFIXES, is_image
from plainnet.data.names import split_of
from plainnet.data.tree import File
from plainnet.errors import PlainnetError

Files = dict[str, File]
"""Images by their key, which is the path below DATA with forward slashes."""
_SUFFIXES = frozenset(IMAGE_SUFFIXES)


def fold(path: str) -> str:
    """Without the differences that a file system or a spreadsheet makes to a name."""
    return path.lower() if path.isascii() else unicodedata.normalize("NFKC", path).casefold()


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _SUFFIXES


def has_suffix_of(key: str, cell: str) -> bool:
    """True too for a cell that has none."""
    return not has_image_suffix(cell) or key.lower().endswith(cell[cell.rfind(".") :].lower())


def _stemmed(path: str) -> list[str]:
    """Its parts, without the image's suffix. A spreadsheet drops the zeros before a number."""
    *folders, name = fold(path[: path.rfind(".")] if has_image_suffix(path) else path).replace("\\", "/").split("/")
    return [*(folder for folder in folders if folder not in ("", ".")), name.lstrip("0") if name.isdigit() else name]


class Finder:
    def __init__(self, root: Path | None, list_images: Callable[[], Files]) -> None:
        """`root` is the folder that keys are relative to, if they are on the disk. It is searched only if need be."""
        self.root = root
        self.list_images = list_images
        self._inside = cache(self._list_folder)
        self._by_ending = cache(self._index_endings)

    @cached_property
    def images(self) -> Files:
        return self.list_images()

    def file(self, key: str) -> File:
        return self.files([key])[0]

    def files(self, keys: Iterable[str]) -> list[File]:
        known = vars(self).get("images", {})
        root = str(self.root)  # quicker to join than a Path
        return [known[key] if key in known or self.root is None else Path(root, key) for key in keys]

    def beside(self, folder: str, cells: Iterable[str]) -> list[str | None]:
        """The key of each cell, as a path from `folder`."""
        keys = []
        latest = None
        for cell in cells:
            inner, slash, name = cell.replace("\\", "/").rpartition("/")
            if (inner or slash) != latest:
                prefix, names = self._inside(folder, latest := inner or slash)
            found = names.get(name) or names.get(fold(name))
            keys.append(found and prefix + found)
        return keys

    def _list_folder(self, folder: str, inner: str) -> tuple[str, dict[str, str]]:
        """The start of its images' keys, and their names, each also by its folded form."""
        place = posixpath.normpath(inner if Path(inner).drive else posixpath.join(folder, inner))
        prefix = "" if place == "." else place.rstrip("/") + "/"
        names = []
        if self.root is None:
            names = self._by_folder.get(prefix, [])
        else:
            with suppress(OSError, ValueError), os.scandir(self.root / place) as entries:
                names = [e.name for e in entries if has_image_suffix(e.name) or (e.is_file() and is_image(Path(e)))]
            if posixpath.isabs(place) or ":" in place:  # so that another table's relative path has the same key
                with suppress(ValueError):
                    prefix = f"{Path(place).relative_to(self.root).as_posix()}/".removeprefix("./")
        spellings = {folded: name for name in names if (folded := fold(name)) != name}
        spellings.update(zip(names, names, strict=True))
        return prefix, spellings

    @cached_property
    def _by_folder(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for key in self.images:
            folder, slash, name = key.rpartition("/")
            folders[folder + slash].append(name)
        return folders

    def _index_endings(self, length: int) -> dict[tuple[str, ...], list[str]]:
        endings = defaultdict(list)
        for key in self.images:
            endings[tuple(_stemmed(key)[-length:])].append(key)
        return endings

    def ending_in(self, cell: str, dropped: int) -> list[str]:
        """The keys that end as the cell does, once it has lost so many leading folders."""
        parts = _stemmed(cell)
        parts = parts[min(dropped, len(parts) - 1) :]
        return self._by_ending(len(parts)).get(tuple(parts), []) if cell else []

    def search(self, cells: Sequence[str], dropped: int) -> list[list[str]]:
        """For each cell, the images that it could mean. Its suffix counts, unless most have been converted."""
        found = [self.ending_in(cell, dropped) for cell in cells]
        exact = [[key for key in keys if has_suffix_of(key, cell)] for cell, keys in zip(cells, found, strict=True)]
        return exact if 2 * sum(map(bool, exact)) > sum(map(bool, found)) else found

    def folders_to_drop(self, cells: Sequence[str]) -> int | None:
        """As few as will do, and the same for all cells: a missing cat/1.jpg must not be taken for dog/1.jpg."""
        deepest = max((len(_stemmed(cell)) for cell in cells), default=1)
        found = [sum(bool(self.ending_in(cell, dropped)) for cell in cells) for dropped in range(min(deepest, 32))]
        return next((dropped for dropped, count in enumerate(found) if count > max(found) / 10), None)


def choose_file(keys: list[str], cell: str, row: Sequence[str], table: str, folder: str) -> str:
    """Of several that end alike, the one that the cell's suffix, the rest of its row or the table's place points to."""
    others = {fold(other) for other in row if other and other != cell}
    own_name = fold(re.split(r"[/\\]", table)[-1])
    split = split_of(own_name) or next(filter(None, map(split_of, others)), None)
    tests: list[Callable[[str], object]] = [
        lambda key: has_suffix_of(key, cell),
        lambda key: key.startswith(f"{folder}/"),
        lambda key: any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", own_name) for name in fold(key).split("/")[:-1]),
        lambda key: split and split in map(split_of, key.split("/")[:-1]),
        lambda key: fold(posixpath.basename(key)).startswith(fold(posixpath.basename(cell))),
        lambda key: others.intersection(fold(key).split("/")[:-1]),
    ]
    for test in tests:
        keys = list(filter(test, keys)) or keys
    if len(keys) > 1:
        raise PlainnetError(f"In {table}, {cell} could be {keys[0]} or {keys[1]}. Say which folder with --images.")
    return keys[0]

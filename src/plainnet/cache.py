"""Where downloads, compiled kernels and decoded images are kept, and for how long."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from plainnet.errors import PlainnetError
from plainnet.files import PARTIAL_SUFFIX, remove, user_path

_DEFAULT_GIGABYTES = 20
_SECONDS_KEPT_UNUSED = 30 * 24 * 3600
_SECONDS_UNTIL_ABANDONED = 3600
SOURCE_FILE = ".source"
_IN_USE_SUFFIX = ".in-use"
STORES = "decoded images"
_TABLES = "checksums of tables"
_HEX = "[0-9a-f]"
# Exact names, since PLAINNET_CACHE may be a folder that also holds the user's own files.
_REMADE = {
    STORES: f"stores/{_HEX * 24}",
    "image checks": f"surveys/{_HEX * 16}.*",
    "kernels": f"kernels/{_HEX * 16}",
    "starting weights": f"starts/{_HEX * 16}.safetensors",
    _TABLES: f"tables/{_HEX * 16}",
}


class Entry(NamedTuple):
    kind: str
    path: Path
    size: int
    used: float
    source: str | None
    """The user's data or file that it is about."""


def cache_folder() -> Path:
    return user_path(os.environ.get("PLAINNET_CACHE") or platformdirs.user_cache_dir("plainnet"))


def size_limit() -> float:
    text = os.environ.get("PLAINNET_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if 0 <= float(text) < 1e9:
            return float(text) * 1e9
    raise PlainnetError(f"PLAINNET_CACHE_GB must be a number of gigabytes, not {text!r}.")


@contextmanager
def holding(entry: Path, wait: bool = True) -> Iterator[bool]:
    """Keep other processes from making the same entry. Yields False if one is making it, and we are not to `wait`.

    Entries appear whole, so where no lock can be had, the only harm is repeated work.
    """
    import filelock

    with ExitStack() as held:
        is_free = True
        with suppress(OSError):
            try:
                held.enter_context(filelock.FileLock(entry.with_suffix(".lock")).acquire(blocking=wait))
            except filelock.Timeout:
                is_free = False
        yield is_free


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


@contextmanager
def using(folder: Path) -> Iterator[None]:
    """No command removes this entry meanwhile."""
    token = folder / f".{uuid.uuid4().hex}{_IN_USE_SUFFIX}.lock"
    try:
        with holding(token):
            yield
    finally:
        with suppress(OSError):
            token.unlink(missing_ok=True)
        mark_used(folder)


def _is_in_use(path: Path) -> bool:
    for token in path.glob(f".*{_IN_USE_SUFFIX}.lock"):
        with holding(token, wait=False) as is_free:
            if not is_free:
                return True
    return False


def describe(kind: str, paths: Iterable[Path]) -> Iterator[Entry]:
    """Those of the paths that exist."""
    for path in paths:
        with suppress(OSError):  # another command may be removing it
            size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
            record = path / SOURCE_FILE
            yield Entry(
                kind, path, size, path.stat().st_mtime, os.fsdecode(record.read_bytes()) if record.exists() else None
            )


def remade_entries() -> list[Entry]:
    """All that is made again when it is needed, from the most recently used down."""
    entries = [entry for kind, pattern in _REMADE.items() for entry in describe(kind, cache_folder().glob(pattern))]
    return sorted(entries, key=lambda entry: -entry.used)


def discard(path: Path) -> bool:
    """Whether it has gone. An entry that a running command uses stays."""
    with suppress(OSError):
        if not _is_in_use(path):
            remove(path)
    return not path.exists()


def tidy() -> None:
    """Remove what killed commands left, the pixels of deleted data, the long unused, and the oldest beyond the limit.

    The latest store does not count against the limit: it may be ImageNet's, and be needed again in a minute.
    """
    room = size_limit()
    now = time.time()
    entries = remade_entries()
    latest_store = next((entry for entry in entries if entry.kind == STORES), None)
    for entry in entries:
        is_orphan = entry.source is not None and os.path.isabs(entry.source) and not os.path.exists(entry.source)  # noqa: PTH110, PTH117
        size = 0 if entry is latest_store else entry.size
        is_old = entry.kind != _TABLES and now - entry.used > _SECONDS_KEPT_UNUSED
        if is_orphan or is_old or size > room:
            discard(entry.path)
        else:
            room -= size
    for folder in (_REMADE[STORES], "surveys"):
        for leftover in describe("", cache_folder().glob(f"{folder}/.{_HEX * 32}{PARTIAL_SUFFIX}")):
            if now - leftover.used > _SECONDS_UNTIL_ABANDONED:
                discard(leftover.path)

"""Where downloads, compiled kernels and decoded images are kept."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("PLAINNET_CACHE") or platformdirs.user_cache_dir("plainnet")).expanduser()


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

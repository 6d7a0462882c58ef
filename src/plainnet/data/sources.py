"""From what the user calls DATA to a Dataset."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from plainnet.cache import cache_folder, tidy
from plainnet.data.dataset import IN_MEMORY, UNSPLIT, Dataset, Listing, Part, join_parts
from plainnet.data.known import DOWNLOADS, NAMES, RUN_MARKER, Download
from plainnet.data.layouts import read_layout
from plainnet.data.layouts.arrays import read_memory
from plainnet.data.reading import Reading
from plainnet.data.survey import survey
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.parallel import shared
from plainnet.terminal import say

DataSource = Any
"""A name, a path, (images, labels), a list of pairs, a DataFrame or a torch Dataset."""
_PLAINLY = Reading()


def locate(source: DataSource) -> DataSource:
    """A known name or an absolute path, unless it is in memory. The user's own folder comes before a public set."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = user_path(source)
    is_users_data = path.is_dir() and any(path.iterdir()) and not (path / RUN_MARKER).exists()
    if isinstance(source, str) and source in NAMES and not is_users_data:
        return source
    if not source or not path.exists():
        cure = f"Give a folder, an archive, a label table or one of: {', '.join(NAMES)}."
        raise PlainnetError(f"There is no data at '{source}'. {cure}")
    return str(path.resolve())


def read_dataset(located: DataSource, reading: Reading = _PLAINLY) -> Dataset:
    """`located` comes from `locate`."""
    return checked(read_listing(located, reading), located, reading)


def checked(listing: Listing, located: DataSource, reading: Reading) -> Dataset:
    tidy()
    return survey(listing, located if isinstance(located, str) else IN_MEMORY, reading)


def read_listing(located: DataSource, reading: Reading = _PLAINLY) -> Listing:
    if not isinstance(located, str):
        return read_memory(located, reading)
    if located == "digits":
        return _digits()
    path = _download(located) if located in DOWNLOADS else Path(located)
    try:
        with shared(_no_collection):
            return read_layout(path, reading)
    except OSError as error:
        raise PlainnetError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


@contextmanager
def _no_collection() -> Iterator[None]:
    """Searching a million new rows for garbage, again and again, is a quarter of the time to read them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _digits() -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)  # its ink runs from 0 to 16
    return join_parts([str(name) for name in digits.target_names], [Part("digits", UNSPLIT, images, digits.target)])


def _download(name: str) -> Path:
    """From the first source that answers, or one whose files are here already."""
    from plainnet.data.download import DownloadError, fetch

    folder = cache_folder() / "data" / name

    def fetch_all(source: Download) -> Path:
        paths = [fetch(source.url + file, checksum, folder / file) for file, checksum in source.files.items()]
        return paths[0] if len(paths) == 1 else folder

    sources = DOWNLOADS[name].sources()
    *earlier, last = sorted(sources, key=lambda source: not all((folder / file).exists() for file in source.files))
    for source in earlier:
        try:
            return fetch_all(source)
        except DownloadError as error:
            say(f"Could not download {error.url} ({error.reason}). Trying another source.")
    return fetch_all(last)

"""From what the user calls DATA to a Dataset."""

import os
from pathlib import Path

import numpy as np

from plainnet.cache import cache_folder, tidy
from plainnet.data.dataset import UNSPLIT, Dataset, Listing, Part, join_parts
from plainnet.data.known import DOWNLOADS, NAMES, RUN_MARKER, Download
from plainnet.data.layouts import read_layout, table
from plainnet.data.survey import survey
from plainnet.data.tree import read_tree
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.terminal import say

DataSource = str | os.PathLike[str]


def locate(source: DataSource) -> str:
    """A known name, or an absolute path. The user's own folder comes before a public set of the same name."""
    path = user_path(source)
    is_users_data = path.is_dir() and any(path.iterdir()) and not (path / RUN_MARKER).exists()
    if isinstance(source, str) and source in NAMES and not is_users_data:
        return source
    if not source or not path.exists():
        cure = f"Give a folder, an archive, a label table or one of: {', '.join(NAMES)}."
        raise PlainnetError(f"There is no data at '{source}'. {cure}")
    return str(path.resolve())


def read_dataset(location: str) -> Dataset:
    """`location` comes from `locate`."""
    tidy()
    return survey(read_listing(location), location)


def read_listing(location: str) -> Listing:
    if location == "digits":
        return _digits()
    path = _download(location) if location in DOWNLOADS else Path(location)
    try:
        if path.is_file() and path.suffix.lower() in table.WORKBOOK_SUFFIXES:
            raise PlainnetError(f"{path} is a workbook. Save its sheet as CSV in UTF-8, and give that.")
        if path.is_file() and path.suffix.lower() in table.SUFFIXES:
            return table.read_file(path)
        return read_layout(read_tree(path), path)
    except OSError as error:
        raise PlainnetError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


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

"""From what the user calls DATA to a Dataset."""

import os
from pathlib import Path

import numpy as np

from plainnet.cache import cache_folder
from plainnet.data.dataset import UNSPLIT, Dataset, Part, join_parts
from plainnet.data.known import DOWNLOADS, NAMES
from plainnet.data.layouts import read_layout
from plainnet.data.tree import read_tree
from plainnet.errors import PlainnetError

DataSource = str | os.PathLike[str]


def locate(source: DataSource) -> str:
    """A known name, or an absolute path. A name always means the public set: write `./mnist` for a folder."""
    if isinstance(source, str) and source in NAMES:
        return source
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise PlainnetError(f"There is no data at '{source}'. Give a folder, an archive or one of: {', '.join(NAMES)}.")
    return str(path.resolve())


def read_dataset(source: DataSource) -> Dataset:
    location = locate(source)
    if location == "digits":
        return _digits()
    path = _download(location) if location in DOWNLOADS else Path(location)
    try:
        return read_layout(read_tree(path), path)
    except OSError as error:
        raise PlainnetError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)  # its ink runs from 0 to 16
    return join_parts([str(name) for name in digits.target_names], [Part("digits", UNSPLIT, images, digits.target)])


def _download(name: str) -> Path:
    from plainnet.data.download import fetch

    download, folder = DOWNLOADS[name], cache_folder() / "data" / name
    paths = [fetch(download.url + file, checksum, folder / file) for file, checksum in download.files.items()]
    return paths[0] if len(paths) == 1 else folder

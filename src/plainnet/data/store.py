"""Decoded images as uint8: a small set in memory, and a large one in files that later runs and other processes share.

A file holds the pixels of a thousand images and then their shapes. It is named after those images' content and
appears whole, so a stopped build goes on where it was, and changed data cannot meet stale pixels.
"""

import hashlib
import os
import shutil
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainnet.cache import SOURCE_FILE, cache_folder, holding, mark_used, tidy, using
from plainnet.data.dataset import Dataset, Sample
from plainnet.errors import WriteError
from plainnet.files import remove, replacing
from plainnet.parallel import in_parallel
from plainnet.terminal import counted, progress, say, warn

MOST_BYTES_IN_MEMORY = 512 << 20
_IMAGES_PER_FILE = 1000
_MOST_OF_THE_FREE_DISK = 0.9
_SECONDS_UNTIL_STALE = 3600


class Decoder(NamedTuple):
    decode: Callable[[Sample], np.ndarray]
    name: str
    """The same only for the same source of data, decoded in the same way."""
    bytes_per_image: float
    """On average."""
    source: str = ""
    """Where the data is. Its pixels leave the cache when it has gone."""


def keep(dataset: Dataset, rows: np.ndarray, pool: np.ndarray, decoder: Decoder) -> Sequence[np.ndarray]:
    """The images of `rows`. If they are most of the sorted `pool`, files hold all of that, for other seeds to use."""
    if len(rows) * decoder.bytes_per_image <= MOST_BYTES_IN_MEMORY:
        with progress("Decoding images", len(rows)) as advance:
            images = in_parallel(decoder.decode, dataset.select(rows))
            return [np.ascontiguousarray(image) for image in counted(images, advance)]
    pool = pool if len(pool) <= 2 * len(rows) else np.sort(rows)
    folder = cache_folder() / "stores" / _hash(decoder.name.encode())
    parts = np.split(pool, range(_IMAGES_PER_FILE, len(pool), _IMAGES_PER_FILE))
    files = [_File(folder / _hash(dataset.digests[part].tobytes()), dataset.select(part)) for part in parts]
    stored = Stored(files, np.searchsorted(pool, rows), decoder.decode)
    held = ExitStack()
    weakref.finalize(stored, held.close)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
        held.enter_context(using(folder))
        mark_used(folder)
        _remove_stale(folder, {file.path.name for file in files})
        _build(folder, files, decoder)
    except (OSError, WriteError) as error:
        warn(
            f"Cannot keep the decoded images in {folder}: {error.strerror}. The rest are decoded each time that they "
            "are used, which is slower. Make room, or set PLAINNET_CACHE to another folder."
        )
    return stored


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


class _File:
    def __init__(self, path: Path, samples: Sequence[Sample]) -> None:
        self.path = path
        self.samples = samples
        self.shapes: np.ndarray | None = None

    def is_there(self) -> bool:
        if self.shapes is None:
            with suppress(OSError):
                pixel_bytes = max(0, self.path.stat().st_size - 8 * len(self.samples))
                shapes = np.fromfile(self.path, "<u4", offset=pixel_bytes).astype(np.int64)
                self.starts = np.cumsum([0, *(3 * shapes[:-1:2] * shapes[1::2])])
                if len(shapes) == 2 * len(self.samples) and self.starts[-1] == pixel_bytes:
                    self.shapes = shapes.reshape(-1, 2)
        return self.shapes is not None

    def write(self, decode: Callable[[Sample], np.ndarray]) -> None:
        shapes = []
        with replacing(self.path) as partial, partial.open("wb") as file:
            for image in in_parallel(decode, self.samples):
                file.write(np.ascontiguousarray(image).data)
                shapes.append(image.shape[:2])
            file.write(np.array(shapes, "<u4").data)
        self.is_there()  # which reads the shapes back

    def expect(self, index: int) -> None:
        if self.shapes is not None:
            with suppress(OSError), self.path.open("rb", buffering=0) as file:
                start, end = self.starts[index : index + 2].tolist()
                os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_WILLNEED)

    def read(self, index: int) -> np.ndarray | None:
        """Read and not mapped: the system caches what it has room for, and a deleted file does no harm."""
        if self.shapes is not None:
            image = np.empty((*self.shapes[index], 3), np.uint8)
            with suppress(OSError), self.path.open("rb", buffering=0) as file:
                file.seek(self.starts[index])
                if file.readinto(image.data) == image.nbytes:
                    return image
        return None


def _build(folder: Path, files: list[_File], decoder: Decoder) -> None:
    missing = [file for file in files if not file.is_there()]
    if not missing:
        return
    (folder / SOURCE_FILE).write_bytes(os.fsencode(decoder.source))
    tidy()  # the store before this one now counts against the limit
    images = sum(len(file.samples) for file in missing)
    needed = images * decoder.bytes_per_image
    free = shutil.disk_usage(folder).free
    if needed > _MOST_OF_THE_FREE_DISK * free:
        raise WriteError(folder, f"they need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
    say(f"Decoding {images:,} images into {folder}: about {needed / 1e9:,.1f} GB, which later runs reuse")
    with progress("Decoding images", images) as advance:
        for wait in (False, True):  # first the files that no other process is writing
            for file in missing:
                with holding(file.path, wait) as is_free:
                    if is_free and not file.is_there():
                        file.write(decoder.decode)
                advance(0 if wait else len(file.samples))


def _remove_stale(folder: Path, wanted: set[str]) -> None:
    """Files for images that have changed."""
    for path in folder.glob("[!.]*"):
        with suppress(OSError):
            if path.stem not in wanted and time.time() - path.stat().st_mtime > _SECONDS_UNTIL_STALE:
                remove(path)


class Stored(Sequence[np.ndarray]):
    def __init__(self, files: list[_File], places: np.ndarray, decode: Callable[[Sample], np.ndarray]) -> None:
        self.files = files
        self.places = places
        self.decode = decode

    def __len__(self) -> int:
        return len(self.places)

    def expect(self, rows: np.ndarray) -> None:
        """Have the system fetch these images meanwhile, where it can."""
        for place in self.places[rows].tolist() if hasattr(os, "posix_fadvise") else ():
            self.files[place // _IMAGES_PER_FILE].expect(place % _IMAGES_PER_FILE)

    def __getitem__(self, row: Any) -> Any:
        number, index = divmod(int(self.places[row]), _IMAGES_PER_FILE)
        image = self.files[number].read(index)
        return self.decode(self.files[number].samples[index]) if image is None else image

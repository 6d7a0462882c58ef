"""Decoded training images: in memory up to a limit, and beyond it in a file that vanishes with the process."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from plainnet.cache import cache_folder
from plainnet.errors import PlainnetError

MOST_BYTES_IN_MEMORY = 512 << 20


class ImageStore(Sequence[np.ndarray]):
    """uint8 arrays of any shapes."""

    def __init__(self, images: Iterable[np.ndarray]) -> None:
        folder = cache_folder()  # the system's temporary folder is often held in memory
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY, buffering=0, dir=str(folder))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[tuple[int, tuple[int, ...]]] = []
        for image in images:
            self._places.append((self._file.tell(), image.shape))
            try:
                if self._file.write(image.tobytes()) != image.nbytes:
                    raise OSError(0, "the disk is full")
            except OSError as error:
                raise PlainnetError(
                    f"Cannot keep the decoded images in {folder}: {error.strerror}. "
                    "Make room, or set PLAINNET_CACHE to another folder."
                ) from error

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: Any) -> Any:
        start, shape = self._places[row]
        self._file.seek(start)
        return np.frombuffer(self._file.read(math.prod(shape)), np.uint8).reshape(shape)

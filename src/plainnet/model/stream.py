"""From the images and folders that a user names to batches of network inputs, a batch in memory at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from plainnet import processes
from plainnet.data.deep import DeepImage, Span, levels_for
from plainnet.data.images import ImageSource, decode, is_image
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.tree import walk
from plainnet.errors import PlainnetError, UnknownLevelsError, UnreadableImageError
from plainnet.files import user_path
from plainnet.parallel import in_parallel
from plainnet.terminal import say, warn

Outcome = TypeVar("Outcome")
_MOST_IMAGES_PER_BATCH, _MOST_PIXELS_PER_BATCH = 250, 16 * 227 * 227


class Named(NamedTuple):
    source: ImageSource
    in_folder: bool
    """Such a file is skipped if it cannot be read. One that the user named is an error."""

    @property
    def path(self) -> str | None:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None


def images_per_batch(height: int, width: int) -> int:
    return max(1, min(_MOST_IMAGES_PER_BATCH, _MOST_PIXELS_PER_BATCH // (height * width)))


def is_collection(images: Any) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim == 4
    return isinstance(images, Iterable) and not isinstance(images, str | bytes | Tensor)


def expand(images: Any) -> list[Named]:
    """One image or several. A folder stands for the images in it."""
    return [named for image in (images if is_collection(images) else [images]) for named in _expand(image)]


def _expand(image: ImageSource) -> list[Named]:
    if not isinstance(image, str | os.PathLike):
        return [Named(image, False)]
    path = user_path(image)
    if not image or not path.exists():
        raise PlainnetError(f"There is no image or folder at '{image}'. Check the path.")
    if not path.is_dir():
        return [Named(image, False)]
    files = [Named(str(file), True) for file in walk(path) if is_image(file)]
    if not files:
        raise PlainnetError(f"The folder {image} holds no images.")
    return files


def map_batches(
    work: Callable[[Tensor], Outcome], images: Sequence[Named], preprocessing: Preprocessing, threads: int
) -> Iterator[tuple[list[Named], Outcome]]:
    """The images that can be read, in order, and what `work` makes of their views: uint8 (images, size, size, 3)."""
    size, read = images_per_batch(preprocessing.size, preprocessing.size), 0
    starts = range(0, len(images), size)

    def one_batch(start: int) -> tuple[list[UnreadableImageError | None], Any]:
        nonlocal preprocessing
        try:
            views = _views(images[start : start + size], preprocessing, threads)
        except UnknownLevelsError:  # found only now, so that a set of ordinary images is not read twice
            spans = (span for span in in_parallel(_span, images, threads) if span)
            preprocessing = with_levels(preprocessing, levels_for(spans))
            views = _views(images[start : start + size], preprocessing, threads)
        good = [view for view in views if isinstance(view, np.ndarray)]
        failures = [None if isinstance(view, np.ndarray) else view for view in views]
        return failures, work(torch.from_numpy(np.stack(good))) if good else None

    for start, (failures, outcome) in zip(starts, processes.in_turns(one_batch, starts), strict=True):
        for failure in filter(None, failures):
            warn(f"Skipped {failure.name}: {failure.reason}.")
        if kept := [images[start + index] for index, failure in enumerate(failures) if failure is None]:
            read += len(kept)
            yield kept, outcome
    if images and not read:
        raise PlainnetError("None of the images can be read.")
    if read < len(images):
        warn(f"Skipped {len(images) - read:,} of {len(images):,} files.")


def with_levels(preprocessing: Preprocessing, found: dict[str, tuple[float, float]]) -> Preprocessing:
    """The model's own levels, and those `found` for any kind of image that it never trained on."""
    if found.keys() <= preprocessing.levels.keys():
        return preprocessing
    completed = replace(preprocessing, levels=found | preprocessing.levels)
    say(f"The model states no range for images of more than 8 bits, so it is taken from these: {completed.describe()}.")
    return completed


def _views(
    batch: Sequence[Named], preprocessing: Preprocessing, threads: int
) -> list[np.ndarray | UnreadableImageError]:
    def view(image: Named) -> np.ndarray | UnreadableImageError:
        try:
            return preprocessing.view(image.source)
        except UnreadableImageError as error:
            if not image.in_folder:
                raise
            return error.with_traceback(None)

    return list(in_parallel(view, batch, threads))


def _span(image: Named) -> Span | None:
    with suppress(UnreadableImageError):
        if isinstance(decoded := decode(image.source, 1), DeepImage):
            return decoded.span
    return None

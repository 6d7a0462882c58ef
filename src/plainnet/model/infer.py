"""The one batched inference loop, and the images and folders that a user gives it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet import processes
from plainnet.data.deep import Channels, DeepImage, Span, levels_for
from plainnet.data.images import Encoded, ImageSource, decode, is_image, name_of
from plainnet.data.layouts import arrays, loose, parquet, read_layout, table
from plainnet.data.reading import Reading
from plainnet.data.tree import walk
from plainnet.errors import PlainnetError, UnknownLevelsError, UnreadableImageError
from plainnet.files import user_path
from plainnet.options import Runtime
from plainnet.parallel import in_parallel
from plainnet.runtime import choose_threads
from plainnet.terminal import say, warn

if TYPE_CHECKING:
    from plainnet.model.model import Model

Views = list[tuple[float, np.ndarray]] | UnreadableImageError
"""Of one image: the weight and the uint8 pixels of each view, or why it is skipped."""
_MOST_IMAGES_PER_BATCH = 250
_MOST_PIXELS_PER_BATCH = 16 * 227 * 227


class Inferred(NamedTuple):
    rows: list[int]
    outputs: Any
    """One for each of those images."""
    skipped: list[UnreadableImageError]


def images_per_batch(height: int, width: int) -> int:
    return max(1, min(_MOST_IMAGES_PER_BATCH, _MOST_PIXELS_PER_BATCH // (height * width)))


def infer(
    model: "Model",
    forward: Callable[[Tensor], Any],
    images: Sequence[Any],
    views: Callable[[Any], Views],
    runtime: Runtime,
) -> Iterator[Inferred]:
    """What `forward` gives on the CPU for each image, averaged over its views, a batch of images at a time.

    Processes take turns, and all get every batch. The caller's code runs with PyTorch's state as the caller left it.
    """
    runtime = replace(runtime, threads=choose_threads(runtime.threads))
    count = images_per_batch(model.preprocessing.size, model.preprocessing.size)

    def run(start: int) -> Inferred:
        rows: list[int] = []
        skipped = []

        def all_views() -> Iterator[tuple[int, float, np.ndarray]]:
            for row, found in enumerate(in_parallel(views, images[start : start + count]), start):
                if isinstance(found, UnreadableImageError):
                    skipped.append(found.with_traceback(None))
                else:
                    yield from ((len(rows), *view) for view in found)
                    rows.append(row)

        parts = []
        with model.inference(runtime):
            for shape, alike in groupby(all_views(), lambda view: view[2].shape[:2]):
                while batch := list(islice(alike, images_per_batch(*shape))):
                    owners, weights, pixels = zip(*batch, strict=True)
                    parts.append((owners, weights, forward(model.inputs(np.stack(pixels)))))
        return Inferred(rows, _averaged(parts, len(rows)) if parts else None, skipped)

    return processes.in_turns(run, range(0, len(images), count))


def _averaged(parts: list[tuple[Sequence[int], Sequence[float], Any]], images: int) -> Any:
    owners, _, outputs = parts[0]
    if len(parts) == 1 and len(owners) == images:
        return outputs
    total = outputs.new_zeros(images, outputs.shape[1])
    for owners, weights, outputs in parts:
        total.index_add_(0, torch.tensor(owners), outputs * torch.tensor(weights)[:, None])
    return total


class Named(NamedTuple):
    source: ImageSource
    in_folder: bool
    """Such a file is skipped if it cannot be read. One that the user named is an error."""
    row: int | None = None
    """Its place in a listing, if it has one."""

    @property
    def path(self) -> str | None:
        return name_of(self.source) if isinstance(self.source, str | os.PathLike | Encoded) else None


def is_collection(images: Any) -> bool:
    if isinstance(images, np.ndarray | Tensor):
        return arrays.is_batch(images)
    if isinstance(images, str | os.PathLike):
        return user_path(images).is_dir() or is_packed(images)
    return isinstance(images, Iterable | torch.utils.data.Dataset) and not isinstance(images, bytes)


def is_packed(path: str | os.PathLike[str]) -> bool:
    """Whether it is a file of many images, or a table of them."""
    return (
        os.fspath(path).lower().endswith((*table.SUFFIXES, ".npz", ".zip"))
        and user_path(path).is_file()
        and not is_image(user_path(path))
    )


def expand(images: Any) -> list[Named]:
    """One image, several, or any DATA. A folder stands for the images in it."""
    if arrays.is_frame(images):
        images = arrays.images_in_frame(images)
    elif labelled := arrays.images_and_labels(images):
        images = labelled[0]
    elif isinstance(images, str | os.PathLike) or not is_collection(images):
        images = [images]
    elif not isinstance(images, Iterable):
        images = [images[row] for row in range(len(images))]
    return [named for image in arrays.unbatched(images) for named in _expand(image)]


def _expand(image: ImageSource) -> list[Named]:
    if not isinstance(image, str | os.PathLike):
        return [Named(image, False)]
    path = user_path(image)
    if not image or not path.exists():
        raise PlainnetError(f"There is no image or folder at '{image}'. Check the path.")
    if is_packed(path):
        return [Named(each, True) for each in _images_in(path)]
    files = (
        [Named(str(file), True) for file in walk(path) if is_image(file)] if path.is_dir() else [Named(image, False)]
    )
    if not files:
        raise PlainnetError(f"The folder {image} holds no images.")
    return files


def _images_in(path: Path) -> Sequence[ImageSource]:
    """A table needs no labels for this."""
    if path.suffix.lower() not in table.SUFFIXES or parquet.find_shards({(path.name,): path}):
        return read_layout(path, Reading(task="classes")).images
    finder = loose.finder_for(path.parent, Reading())
    return [
        image for own in table.read_tables(path, "", finder, Reading(), True) for image in table.images_in(own, finder)
    ]


def infer_named(
    model: "Model", forward: Callable[[Tensor], Any], images: Sequence[Named], runtime: Runtime
) -> Iterator[tuple[list[Named], Any]]:
    """The images that can be read, in order, with the outputs for their central views."""
    done = read = 0

    def views(image: Named) -> Views:
        try:
            return [(1.0, model.preprocessing.view(image.source))]
        except UnreadableImageError as error:
            if not image.in_folder:
                raise
            return error

    while rest := images[done:]:
        try:
            for rows, outputs, skipped in infer(model, forward, rest, views, runtime):
                done += len(rows) + len(skipped)
                read += len(rows)
                for failure in skipped:
                    warn(f"Skipped {failure.name}: {failure.reason}.")
                if rows:
                    yield [rest[row] for row in rows], outputs
        except UnknownLevelsError:  # found only now, so that a set of ordinary images is not read twice
            model = with_levels(model, levels_of(images, runtime, model.preprocessing.channels))
    if images and not read:
        raise PlainnetError("None of the images can be read.")
    if read < len(images):
        warn(f"Skipped {len(images) - read:,} of {len(images):,} files.")


def levels_of(images: Sequence[Named], runtime: Runtime, channels: Channels = None) -> dict[str, tuple[float, float]]:
    def span(image: Named) -> Span | None:
        with suppress(UnreadableImageError):
            if isinstance(decoded := decode(image.source, 1, channels), DeepImage):
                return decoded.span
        return None

    return levels_for(filter(None, in_parallel(span, images, choose_threads(runtime.threads))))


def with_levels(model: "Model", found: dict[str, tuple[float, float]]) -> "Model":
    """The model's own levels, and those `found` for any kind of image that it never trained on."""
    if found.keys() <= model.preprocessing.levels.keys():
        return model
    completed = replace(model.preprocessing, levels=found | model.preprocessing.levels)
    say(f"The model states no range for images of more than 8 bits, so it is taken from these: {completed.describe()}.")
    return replace(model, preprocessing=completed)

"""Score two images, or two folders whose images are paired by name."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from plainnet.analysis.perceptual.base import Comparison
from plainnet.analysis.perceptual.dists import DISTS
from plainnet.analysis.perceptual.lpips import LPIPS
from plainnet.arguments import type_checked
from plainnet.data.images import is_image, open_image
from plainnet.data.names import tidy
from plainnet.data.tree import walk
from plainnet.devices import choose_device
from plainnet.errors import PlainnetError, UnknownLevelsError, check_choice
from plainnet.files import user_path
from plainnet.model.infer import Named, levels_of
from plainnet.model.loading import AnyModel
from plainnet.options import Runtime
from plainnet.parallel import in_parallel
from plainnet.runtime import choose_threads, computing, send
from plainnet.terminal import progress, so_many, warn

METRICS = ("lpips-vgg", "lpips-alex", "dists")
_PIXELS_IN_A_BATCH = 1 << 18
_PAIRS_READ_AT_ONCE = 8
_MOST_PIXELS = 25_000_000  # VGG's maps of such a pair take 30 GB
Pair = tuple[Path, Path]


@type_checked()
def distances(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    metric: str = "lpips-vgg",
    weights: str | os.PathLike[str] | None = None,
    backbone: AnyModel | None = None,
    size: int | None = None,
    device: str = "auto",
    precision: str = "exact",
    threads: int | None = None,
) -> Iterator[dict[str, Any]]:
    """For each pair, as it is scored: {"a", "b", "distance"}. `size` first brings each image's short side to that.

    A pair from two folders that cannot be scored is skipped with a warning.
    """
    check_choice("metric", metric, METRICS)
    if size is not None and not 1 <= size <= 4096:
        raise PlainnetError(f"size must be from 1 to 4,096, not {size}.")
    runtime = Runtime(device=device, precision=precision, threads=threads)
    pairs = pair_up(user_path(a), user_path(b))
    options: dict[str, Any] = {"backbone": backbone, "value_range": (0, 255), "precision": precision}
    module = (
        DISTS(weights, **options) if metric == "dists" else LPIPS(metric.removeprefix("lpips-"), weights, **options)
    )
    return _scored(
        module.to(choose_device(device)), pairs, user_path(a).is_dir() or user_path(b).is_dir(), size, runtime
    )


def pair_up(a: Path, b: Path) -> list[Pair]:
    """By their paths within the folders, whatever their suffixes. One image is set against all of a folder's."""
    for path in (a, b):
        if not path.exists():
            raise PlainnetError(f"There is no image or folder at '{path}'. Check the path.")
    ours, theirs = ([file for file in walk(path) if is_image(file)] if path.is_dir() else [path] for path in (a, b))
    if not (a.is_dir() and b.is_dir()):
        pairs = [(one, other) for one in ours for other in theirs]
    else:
        namesakes = defaultdict(list)
        for file in theirs:
            namesakes[tidy(str(file.relative_to(b).with_suffix("")))].append(file)
        pairs = []
        for file in ours:
            found = namesakes[tidy(str(file.relative_to(a).with_suffix("")))]
            found = [other for other in found if other.suffix == file.suffix] or found
            if len(found) > 1:
                raise PlainnetError(f"{file} could be paired with {found[0]} or {found[1]}. Remove one.")
            pairs += [(file, other) for other in found]
        if pairs and (alone := sorted({*ours, *theirs} - {file for pair in pairs for file in pair})):
            warn(f"Without a namesake, and so left out: {so_many(len(alone), 'image')}, such as {alone[0]}.")
    if not pairs:
        raise PlainnetError(f"{a} and {b} hold no images with the same names.")
    return pairs


def _scored(
    module: Comparison, pairs: list[Pair], may_skip: bool, size: int | None, runtime: Runtime
) -> Iterator[dict[str, Any]]:
    def read(pair: Pair) -> np.ndarray | str:
        try:
            return _read(pair, size, module.minimum_size, runtime)
        except PlainnetError as error:
            if not may_skip:
                raise
            return str(error)

    def readable() -> Iterator[tuple[Pair, np.ndarray]]:
        for some in batched(pairs, _PAIRS_READ_AT_ONCE, strict=False):
            for pair, found in zip(some, in_parallel(read, some, choose_threads(runtime.threads)), strict=True):
                if isinstance(found, str):
                    warn(f"Skipped a pair. {found}")
                else:
                    yield pair, found

    done = 0
    with progress("Scoring", len(pairs)) as advance:
        for shape, alike in groupby(readable(), lambda each: each[1].shape):
            for batch in batched(alike, max(1, _PIXELS_IN_A_BATCH // (shape[1] * shape[2])), strict=False):
                pixels = send(np.stack([both for _, both in batch], 1), module.mean.device).permute(0, 1, 4, 2, 3)
                with computing(runtime), torch.no_grad():
                    values = module(*pixels).tolist()
                for ((one, other), _), value in zip(batch, values, strict=True):
                    yield {"a": str(one), "b": str(other), "distance": value}
                done += len(batch)
                advance(len(batch))
    if not done:
        raise PlainnetError("None of the pairs can be scored.")


def _read(pair: Pair, size: int | None, least: int, runtime: Runtime) -> np.ndarray:
    """uint8 (2, height, width, 3)."""
    try:
        images = [open_image(file) for file in pair]
    except UnknownLevelsError:  # one scale for both, or a difference in brightness would vanish
        levels = levels_of([Named(file, False) for file in pair], runtime)
        images = [open_image(file, levels) for file in pair]
    if size is not None:
        shapes = [[round(side * size / min(image.size)) for side in image.size] for image in images]
        shapes = [shapes[0]] * 2 if np.ptp(shapes, 0).max() <= 1 else shapes  # the same but for rounding
    else:
        shapes = [list(image.size) for image in images]
    width, height = shapes[0]
    if shapes[0] != shapes[1]:
        ours, theirs = (" x ".join(map(str, image.size)) for image in images)
        raise PlainnetError(f"{pair[0]} is {ours}, and {pair[1]} is {theirs}. If they have one shape, use --size.")
    if min(width, height) < least or width * height > _MOST_PIXELS:
        raise PlainnetError(
            f"{pair[0]} is {width} x {height}. It needs {least} pixels a side, and at most 25 megapixels."
        )
    return np.stack([np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) for image in images])

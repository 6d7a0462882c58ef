"""Stream a model's features into a folder: a .npy file for each layer, and the paths in the same order."""

import math
import shutil
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from plainnet import processes
from plainnet.errors import PlainnetError
from plainnet.files import check_new_or_empty, replacing
from plainnet.model.infer import expand
from plainnet.model.model import Model
from plainnet.options import Runtime
from plainnet.terminal import printable, progress

PATHS_FILE = "paths.txt"


def write_features(
    model: Model, paths: Sequence[str], layers: Sequence[str], folder: Path, pool: str | None, runtime: Runtime
) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each layer's array. The files appear only once they are complete."""
    processes.rank_zero_only(check_new_or_empty)(folder)
    if processes.world().rank:  # it does its turns, and the first process writes
        deque(model.feature_batches(expand(paths), layers, pool, runtime), 0)
        return {}
    images = expand(paths)
    is_new = not folder.exists()
    count = 0
    shapes = {}
    try:
        with ExitStack() as stack, progress("Features", len(images)) as advance:
            files: dict[str, IO[bytes]] = {}
            for batch, features in model.feature_batches(images, layers, pool, runtime):
                if not files:
                    folder.mkdir(parents=True, exist_ok=True)
                    shapes = {layer: array.shape[1:] for layer, array in features.items()}
                    _check_room(folder, 4 * len(images) * sum(map(math.prod, shapes.values())))
                    for key, name in {PATHS_FILE: PATHS_FILE, **{layer: f"{layer}.npy" for layer in shapes}}.items():
                        files[key] = stack.enter_context(stack.enter_context(replacing(folder / name)).open("wb"))
                    _write_headers(files, shapes, len(images))
                for layer, array in features.items():
                    files[layer].write(array.data)
                files[PATHS_FILE].write("".join(f"{printable(image.path)}\n" for image in batch).encode())
                count += len(batch)
                advance(len(batch))
            _write_headers(files, shapes, count)  # some may have been skipped
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # which succeeds only if nothing came of it
    return {layer: (count, *shape) for layer, shape in shapes.items()}


def _write_headers(files: dict[str, IO[bytes]], shapes: dict[str, tuple[int, ...]], count: int) -> None:
    """NumPy pads a header so that its length does not depend on the count."""
    for layer, shape in shapes.items():
        files[layer].seek(0)
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (count, *shape)}
        np.lib.format.write_array_header_1_0(files[layer], header)


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        sizes = f"need {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free"
        raise PlainnetError(f"These features {sizes}. Use --pool mean, or a later layer.")

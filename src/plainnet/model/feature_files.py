"""Stream a model's features into a folder: a .npy file for each layer, and the paths and labels in the same order."""

import math
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from plainnet import processes
from plainnet.data.dataset import UNSPLIT, Listing, joined_by
from plainnet.data.images import is_image
from plainnet.data.known import NAMES
from plainnet.data.reading import Reading
from plainnet.data.sources import locate
from plainnet.errors import PlainnetError
from plainnet.files import check_new_or_empty, replacing, user_path
from plainnet.model.infer import Named, expand
from plainnet.model.model import Model
from plainnet.options import Runtime
from plainnet.spreadsheet import write_table
from plainnet.terminal import printable, progress, say

PATHS_FILE = "paths.txt"
LABELS_FILE = "labels.csv"


def write_features(
    model: Model,
    paths: Sequence[str],
    layers: Sequence[str],
    folder: Path,
    pool: str | None,
    runtime: Runtime,
    reading: Reading,
) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each layer's array. The files appear only once they are complete."""
    processes.rank_zero_only(check_new_or_empty)(folder)
    images, listing = _images_and_listing(model, paths, reading)
    model = replace(model, preprocessing=model.preprocessing.read_as(reading))
    if processes.world().rank:  # it does its turns, and the first process writes
        deque(model.feature_batches(images, layers, pool, runtime), 0)
        return {}
    is_new = not folder.exists()
    done: list[Named] = []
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
                files[PATHS_FILE].write("".join(f"{printable(_name(image))}\n" for image in batch).encode())
                done += batch
                advance(len(batch))
            _write_headers(files, shapes, len(done))  # some may have been skipped
            if listing is not None:
                write_table(folder / LABELS_FILE, _label_rows(done, listing))
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # which succeeds only if nothing came of it
    return {layer: (len(done), *shape) for layer, shape in shapes.items()}


def _images_and_listing(model: Model, paths: Sequence[str], reading: Reading) -> tuple[list[Named], Listing | None]:
    """One path may be DATA. Of a plain folder every image is taken, whether it has a label or not."""
    if len(paths) > 1 and reading.given().keys() - {"levels", "channels"}:
        raise PlainnetError("The flags that say how to read DATA need one folder or table, and not several paths.")
    path = user_path(paths[0])
    if len(paths) > 1 or (path.is_file() and is_image(path)) or not (path.exists() or paths[0] in NAMES):
        return expand(paths), None
    try:
        listing, _ = model.read_listing(locate(paths[0]), reading)
    except PlainnetError as error:
        if reading.given().keys() - {"levels", "channels"}:
            raise
        images = expand(paths)
        say(f"No labels are written. {error}")
        return images, None
    if not path.is_dir() or reading.images is not None or not isinstance(listing.images[0], Path):
        return [Named(image, True, row) for row, image in enumerate(listing.images)], listing
    rows = {image: row for row, image in enumerate(listing.images)}
    root = path.resolve()
    return [
        image._replace(row=rows.get(root / Path(str(image.source)).relative_to(path))) for image in expand(paths)
    ], listing


def _name(image: Named) -> str:
    return image.path or f"image {image.row}"


def _label_rows(images: Sequence[Named], listing: Listing) -> Iterator[dict[str, object]]:
    splits = {row: name for name, rows in listing.splits.items() if name != UNSPLIT for row in rows.tolist()}
    groups = joined_by(len(listing.images), listing.groups.values())
    for image in images:
        row = image.row or 0
        cells: dict[str, object] = {"label": listing.classes[listing.labels[row]]}
        if listing.targets is not None:
            cells = dict(zip(listing.classes, listing.targets[row].tolist(), strict=True))
        cells |= {"split": splits.get(row, ""), "group": int(groups[row])}
        yield {"path": _name(image)} | (dict.fromkeys(cells, "") if image.row is None else cells)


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

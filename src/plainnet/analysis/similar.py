"""AlexNet, section 6.1: images whose last hidden layers are close are alike in content, though not in pixels."""

import os
from typing import Any

import numpy as np
import torch

from plainnet.analysis.report import figures
from plainnet.arguments import type_checked
from plainnet.errors import PlainnetError
from plainnet.files import write_file
from plainnet.model import Model
from plainnet.model.infer import Named, expand, is_collection, levels_of, with_levels
from plainnet.model.loading import AnyModel, as_model
from plainnet.model.model import Images
from plainnet.options import Runtime
from plainnet.outputs import as_png, output_path
from plainnet.terminal import progress

_MOST_DRAWN = 20  # rows, and neighbours in each


@type_checked("image", "among")
def similar(
    model: AnyModel,
    image: Images,
    among: Images,
    *,
    top: int = 6,
    out: str | os.PathLike[str] | None = None,
    precision: str = "exact",
    threads: int | None = None,
) -> dict[str, Any] | list[dict[str, Any]]:
    """The `top` images nearest to `image`, by Euclidean distance, but for its own file. Several images give a list.

    `out` names a PNG file to draw them in, with each image at the start of its row.
    """
    if top < 1:
        raise PlainnetError(f"top must be at least 1, not {top}.")
    picture = None if out is None else output_path(out, ".png", "--out")
    runtime = Runtime(precision=precision, threads=threads)
    model = as_model(model)
    asked = expand(image)
    candidates = [each._replace(row=row) for row, each in enumerate(expand(among))]
    if not asked or not candidates:
        raise PlainnetError("Give at least one image, and one to search among.")
    layer = model.net.last_hidden()
    batches = list(model.feature_batches(asked, [layer], None, runtime))
    queries = [each for batch, _ in batches for each in batch]
    wanted = torch.from_numpy(np.concatenate([found[layer] for _, found in batches])).flatten(1)
    own_files = np.array([_file_of(each) for each in queries], object)

    distances = torch.empty(len(queries), 0)
    rows = torch.empty(len(queries), 0, dtype=torch.long)
    with progress("Searching", len(candidates)) as advance:
        for batch, found in model.feature_batches(candidates, [layer], None, runtime):
            gaps = torch.cdist(wanted.double(), torch.from_numpy(found[layer]).flatten(1).double()).float()
            gaps[torch.from_numpy(own_files[:, None] == [_file_of(each) for each in batch])] = torch.inf
            distances, order = torch.cat([distances, gaps], 1).sort(dim=1, stable=True)
            rows = torch.cat([rows, torch.tensor([each.row for each in batch]).expand(len(queries), -1)], 1)
            rows = rows.gather(1, order[:, :top])
            distances = distances[:, :top]
            advance(len(batch))
    nearest = [
        [(candidates[row], gap) for row, gap in zip(own, gaps, strict=True) if gap < np.inf]
        for own, gaps in zip(rows.tolist(), distances.tolist(), strict=True)
    ]
    if picture is not None:
        lines = [[query, *(each for each, _ in own[:_MOST_DRAWN])] for query, own in zip(queries, nearest, strict=True)]
        write_file(picture, as_png(_draw(model, lines[:_MOST_DRAWN], runtime)))
    results = [
        {"path": query.path, "nearest": [{"path": each.path, "index": each.row, "distance": gap} for each, gap in own]}
        for query, own in zip(queries, nearest, strict=True)
    ]
    return results if is_collection(image) else results[0]


def _file_of(image: Named) -> object:
    return object() if image.path is None else os.path.realpath(image.path)


def _draw(model: Model, lines: list[list[Named]], runtime: Runtime) -> Any:
    shown = [each for line in lines for each in line]
    preprocessing = with_levels(model, levels_of(shown, runtime, model.preprocessing.channels)).preprocessing
    columns = max(map(len, lines))
    pixels = np.full((len(lines), columns, preprocessing.size, preprocessing.size, 3), 255, np.uint8)
    for row, line in zip(pixels, lines, strict=True):
        row[: len(line)] = [preprocessing.view(each.source) for each in line]
    return figures.sheet(pixels.reshape(-1, *pixels.shape[2:]), columns)

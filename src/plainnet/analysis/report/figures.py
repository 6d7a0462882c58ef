"""The report's pictures, each as a data URL. None holds users' text, so none depends on a font for it."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from plainnet.data.dataset import Dataset
from plainnet.data.preprocessing import Preprocessing
from plainnet.errors import ChangedImageError
from plainnet.nets.network import Network

_SMALLEST_TILE = 48
_LARGEST_TILE = 224
_GAP = 4
_MOST_MATRIX_CELLS = 200


def embed(image: Image.Image, kind: str) -> str:
    image.save(content := io.BytesIO(), kind, quality=88)
    return _data_url(f"image/{kind.lower()}", content)


def _data_url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user

    return Figure((width, height), layout="constrained")


def _embed_figure(figure: Any) -> str:
    figure.savefig(
        content := io.BytesIO(),
        format="svg",
        bbox_inches="tight",
        metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
    )
    return _data_url("image/svg+xml", content)


def views(preprocessing: Preprocessing, dataset: Dataset, rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Which of the images are still there, and their pixels. The others are black."""
    size = preprocessing.size
    is_there = np.zeros(len(rows), bool)
    pixels = np.zeros((len(rows), size, size, 3), np.uint8)
    for index, image in enumerate(dataset.select(rows)):
        with suppress(ChangedImageError):
            pixels[index] = preprocessing.view(image)
            is_there[index] = True
    return is_there, torch.from_numpy(pixels)


def curves(series: Mapping[str, Sequence[float | None]], metric: tuple[str, str, int]) -> str:
    figure = _figure(9.6, 3.1)
    for axes, (measure, title, factor) in zip(figure.subplots(1, 2), [("loss", "Loss", 1), metric], strict=True):
        for split in ("train", "validation"):
            values = np.array(series.get(f"{split}_{measure}", ()), float) * factor
            if np.isfinite(values).any():
                axes.plot(np.arange(1, len(values) + 1), values, marker="o" if len(values) <= 30 else "", label=split)
        axes.set(xlabel="Epoch", ylabel=title)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    return _embed_figure(figure)


def confusion(labels: np.ndarray, guesses: np.ndarray, counts: np.ndarray, classes: int) -> str:
    """With very many classes, a cell stands for a block of neighbours, so that none is too small to see."""
    from matplotlib.colors import PowerNorm

    block = math.ceil(classes / _MOST_MATRIX_CELLS)
    side = math.ceil(classes / block)
    matrix = np.zeros((side, side))
    np.add.at(matrix, (labels // block, guesses // block), counts)
    figure = _figure(6.4, 5.4)
    axes = figure.subplots()
    edge = side * block - 0.5
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    shown = axes.imshow(shares, "Blues", PowerNorm(0.4, 0, 1), interpolation="none", extent=(-0.5, edge, edge, -0.5))
    axes.set(xlabel="Predicted class, by index", ylabel="True class, by index")
    figure.colorbar(shown, label="Share of the row" + (f" ({block} classes to a cell)" if block > 1 else ""))
    return _embed_figure(figure)


def filters(net: Network) -> str:
    """Each filter of the first layer at its own contrast, with zero as grey."""
    weights = next(iter(net.layers(nn.Conv2d).values())).weight.detach().float().cpu().permute(0, 2, 3, 1).numpy()
    peaks = abs(weights).max((1, 2, 3), keepdims=True).clip(1e-30)
    return mosaic(
        (127.5 + 127.5 * weights / peaks).round().astype(np.uint8).repeat(3 // weights.shape[3], 3), columns=16
    )


def mosaic(images: np.ndarray, columns: int) -> str:
    """Square uint8 images (images, side, side, 3) in rows. Small ones are enlarged without smoothing."""
    side = images.shape[1]
    columns = min(columns, len(images))
    tile = min(_LARGEST_TILE, side * math.ceil(_SMALLEST_TILE * 16 / max(8, columns) / side))
    step = tile + _GAP
    is_small = tile > side
    sheet = Image.new("RGB", (columns * step - _GAP, math.ceil(len(images) / columns) * step - _GAP), "white")
    for index, image in enumerate(images):
        resized = Image.fromarray(image).resize((tile, tile), Image.Resampling.NEAREST if is_small else None)
        sheet.paste(resized, (index % columns * step, index // columns * step))
    return embed(sheet, "PNG" if is_small else "JPEG")

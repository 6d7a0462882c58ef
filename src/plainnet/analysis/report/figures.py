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

COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf", "#bcbd22", "#393b79")
_NO_COLOUR = "#c8ccd2"
_MOST_POINTS = 1500
_SMALLEST_TILE = 48
_LARGEST_TILE = 224
_GAP = 4
_MOST_MATRIX_CELLS = 200


def embed(image: Image.Image, kind: str) -> str:
    image.save(content := io.BytesIO(), kind, quality=88)
    return _data_url(f"image/{kind.lower()}", content)


def _data_url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"


def _figure(width: float, height: float, left: float = 0.08) -> Any:
    """Fixed margins, since finding them draws the figure twice more."""
    from matplotlib.figure import Figure  # not pyplot, whose state belongs to the user

    figure = Figure((width, height))
    figure.subplots_adjust(left=left, right=0.97, bottom=0.5 / height, top=0.97, wspace=0.28)
    return figure


def _embed_figure(figure: Any) -> str:
    figure.savefig(
        content := io.BytesIO(),
        format="svg",
        metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
    )
    return _data_url("image/svg+xml", content)


def spread(count: int, most: int) -> np.ndarray:
    """At most so many places among `count`, evenly apart."""
    return np.linspace(0, count - 1, min(most, count)).astype(int)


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


def diagnostics(members: Sequence[tuple[np.ndarray, np.ndarray]], calibration: Sequence[Mapping[str, Any]]) -> str:
    """`members` has, for each colour, which images are of that class and every image's score for it."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    figure = _figure(9.6, 3.1, left=0.06)
    roc, precision_recall, reliability = figure.subplots(1, 3)
    for (is_true, scores), colour in zip(members, COLOURS, strict=False):
        if not is_true.all():
            roc.plot(*roc_curve(is_true, scores)[:2], color=colour)
            precision, recall, _ = precision_recall_curve(is_true, scores, drop_intermediate=True)
            precision_recall.plot(recall, precision, color=colour, drawstyle="steps-post")
    given, observed = np.array([(row["probability"], row["observed"]) for row in calibration]).T
    reliability.vlines(given, *np.array([row["observed_interval"] for row in calibration]).T, color="#55606e")
    reliability.plot(given, observed, "o", color="#1c2430", markersize=4)
    titles = ("1 - specificity", "Sensitivity"), ("Recall", "Precision"), ("Probability given", "Share that came true")
    for axes, (across, up) in zip(figure.axes, titles, strict=True):
        if axes is not precision_recall:
            axes.plot([0, 1], [0, 1], color=_NO_COLOUR, zorder=0)
        axes.set(
            xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel=across, ylabel=up
        )
        axes.spines[["top", "right"]].set_visible(False)
    return _embed_figure(figure)


def against_truth(targets: np.ndarray, outputs: np.ndarray) -> str:
    rows = spread(len(targets), _MOST_POINTS)
    figure = _figure(0.4 + 3.4 * targets.shape[1], 3.4, left=0.2 / targets.shape[1])
    for axes, truth, values in zip(
        figure.subplots(1, targets.shape[1], squeeze=False)[0], targets.T, outputs.T, strict=True
    ):
        axes.plot(truth[rows], values[rows], ".", alpha=0.4)
        axes.axline((float(truth[0]),) * 2, slope=1, color=_NO_COLOUR, zorder=0)
        axes.set(xlabel="Label", ylabel="Predicted")
        axes.spines[["top", "right"]].set_visible(False)
    return _embed_figure(figure)


def scatter(places: np.ndarray, colours: np.ndarray) -> str:
    """`colours` are places in COLOURS, or -1 for none; or else floats to shade by."""
    figure = _figure(7.2, 4.8, left=0.01)
    axes = figure.subplots()
    if colours.dtype.kind == "f":
        figure.colorbar(axes.scatter(*places.T, c=colours, s=16), label="Label")
    else:
        for place in np.unique(colours):
            axes.plot(*places[colours == place].T, "o", markersize=4, color=(*COLOURS, _NO_COLOUR)[place])
    axes.set_axis_off()
    return _embed_figure(figure)


def confusion(labels: np.ndarray, guesses: np.ndarray, counts: np.ndarray, classes: int) -> str:
    """With very many classes, a cell stands for a block of neighbours, so that none is too small to see."""
    from matplotlib.colors import PowerNorm

    block = math.ceil(classes / _MOST_MATRIX_CELLS)
    side = math.ceil(classes / block)
    matrix = np.zeros((side, side))
    np.add.at(matrix, (labels // block, guesses // block), counts)
    figure = _figure(6.4, 5.4, left=0.12)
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
    picture = sheet(images, columns)
    is_enlarged = picture.width > min(columns, len(images)) * (images.shape[1] + _GAP)
    return embed(picture, "PNG" if is_enlarged else "JPEG")


def sheet(images: np.ndarray, columns: int) -> Image.Image:
    """Square uint8 images (images, side, side, 3) in rows. Small ones are enlarged without smoothing."""
    side = images.shape[1]
    columns = min(columns, len(images))
    tile = min(_LARGEST_TILE, side * math.ceil(_SMALLEST_TILE * 16 / max(8, columns) / side))
    step = tile + _GAP
    is_small = tile > side
    picture = Image.new("RGB", (columns * step - _GAP, math.ceil(len(images) / columns) * step - _GAP), "white")
    for index, image in enumerate(images):
        resized = Image.fromarray(image).resize((tile, tile), Image.Resampling.NEAREST if is_small else None)
        picture.paste(resized, (index % columns * step, index // columns * step))
    return picture

"""The papers' test protocols: which views of an image a network sees, and how its answers are averaged."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet.data.images import ImageSource, open_image
from plainnet.data.preprocessing import LARGEST_SCALE, Preprocessing, centre
from plainnet.engine import accelerate
from plainnet.errors import ChangedImageError, PlainnetError
from plainnet.model import Model
from plainnet.model.model import checked_logits
from plainnet.model.stream import images_per_batch
from plainnet.nets.builder import Network
from plainnet.nets.layers import unroll
from plainnet.parallel import in_parallel

PROTOCOLS = ("center", "flip", "ten-crop", "dense", "multi-crop")
_GRID = 5


class View(NamedTuple):
    image: int
    weight: float
    pixels: np.ndarray


def papers_scales(preprocessing: Preprocessing) -> tuple[int, ...]:
    """VGG, section 4.2: the ends and middle of a jittered range, else S - 32, S and S + 32."""
    low, high = preprocessing.scales or (preprocessing.size, preprocessing.size)
    if low == high:
        step = round(32 * preprocessing.size / 224)
        low, high = max(preprocessing.size, low - step), high + step
    return tuple(dict.fromkeys((low, preprocessing.test_scale, high)))


def choose_scales(model: Model, protocol: str, scales: Sequence[int] | str | None) -> tuple[int, ...]:
    if scales == "paper" or (scales is None and protocol == "multi-crop"):
        return papers_scales(model.preprocessing)
    if scales is None:
        return (model.preprocessing.test_scale,)
    size = model.preprocessing.size
    if not scales or not all(isinstance(scale, int) and size <= scale <= LARGEST_SCALE for scale in scales):
        raise PlainnetError(f"scales must be 'paper' or whole numbers from {size} to {LARGEST_SCALE}, not {scales}.")
    return tuple(map(int, scales))


def views(image: np.ndarray, preprocessing: Preprocessing, protocol: str) -> list[tuple[int, np.ndarray]]:
    """The views of one rescaled image, each with how often it counts. Crops that coincide are run once."""
    size = preprocessing.size
    if protocol in ("ten-crop", "multi-crop") and preprocessing.scales is None:
        margin = max(1, size // 16)  # a whole image has no room for crops, so it gets what training's shifts had
        image = np.pad(image, [(margin, margin), (margin, margin), (0, 0)], "reflect")
    if protocol == "ten-crop":
        square = centre(image, min(image.shape[:2]))
        corners = Counter(product((0, len(square) - size), repeat=2))
        crops = [(1, centre(image, size)), *_crops(square, corners, size)]
    elif protocol == "multi-crop":
        starts = (np.linspace(0, side - size, _GRID).round().astype(int) for side in image.shape[:2])
        crops = _crops(image, Counter(product(*starts)), size)
    else:
        crops = [(1, image if protocol == "dense" else centre(image, size))]
    return crops if protocol == "center" else crops + [(count, crop[:, ::-1]) for count, crop in crops]


def _crops(image: np.ndarray, corners: Counter[tuple[int, ...]], size: int) -> list[tuple[int, np.ndarray]]:
    return [(count, image[top : top + size, left : left + size]) for (top, left), count in corners.items()]


def dense_logits(net: Network, images: Tensor) -> Tensor:
    """VGG, section 3.2: the dense layers act as convolutions on the whole last map, and their scores are averaged."""
    side = unroll(net.architecture, 1)[0][-1].shape[-1]  # of the last map, for an input of the training size
    maps = net.features(images)
    # (image, row, column, channel, side, side)
    windows = maps.unfold(2, side, 1).unfold(3, side, 1).permute(0, 2, 3, 1, 4, 5)
    scores = net.classifier(accelerate(net.avgpool)(windows.flatten(0, 2).contiguous()).flatten(1))
    return scores.unflatten(0, (len(images), -1)).mean(1)


def probabilities(
    model: Model,
    images: Sequence[ImageSource],
    protocol: str,
    scales: Sequence[int],
    precision: str,
    threads: int | None,
    advance: Callable[[int], None],
) -> Tensor:
    """(images, classes): the softmax, averaged over views and scales. Zeros for an image that has changed or gone."""
    total, done = torch.zeros(len(images), len(model.classes)), 0
    net = accelerate(model.net, precision)
    with model.inference(precision, threads):
        for batch in _batches(_all_views(images, model.preprocessing, protocol, scales)):
            inputs = model.inputs(torch.from_numpy(np.stack([view.pixels for view in batch])))
            logits = checked_logits(dense_logits(net, inputs) if protocol == "dense" else net(inputs))
            weights = torch.tensor([view.weight for view in batch])
            total.index_add_(0, torch.tensor([view.image for view in batch]), logits.softmax(1) * weights[:, None])
            advance(batch[-1].image - done)
            done = batch[-1].image
    return total


def _all_views(
    images: Sequence[ImageSource], preprocessing: Preprocessing, protocol: str, scales: Sequence[int]
) -> Iterator[View]:
    def at_each_scale(source: ImageSource) -> list[np.ndarray]:
        try:
            decoded = np.asarray(open_image(source, preprocessing.levels, max(scales))) if len(scales) > 1 else source
            return [preprocessing.rescale(decoded, scale) for scale in scales]
        except ChangedImageError:
            return []

    for index, rescaled in enumerate(in_parallel(at_each_scale, images, torch.get_num_threads())):
        for image in rescaled:
            counted = views(image, preprocessing, protocol)
            whole = len(scales) * sum(count for count, _ in counted)
            yield from (View(index, count / whole, pixels) for count, pixels in counted)


def _batches(all_views: Iterable[View]) -> Iterator[list[View]]:
    for (height, width, _), alike in groupby(all_views, lambda view: view.pixels.shape):
        while batch := list(islice(alike, images_per_batch(height, width))):
            yield batch

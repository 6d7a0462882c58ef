"""The papers' test protocols: which views of an image a network sees, and how its answers are averaged."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from torch import Tensor

from plainnet.data.images import ImageSource
from plainnet.data.preprocessing import LARGEST_SCALE, Preprocessing, centre
from plainnet.engine import accelerate
from plainnet.errors import ChangedImageError, PlainnetError
from plainnet.model import Model
from plainnet.model.infer import Inferred, Views, infer
from plainnet.nets.layers import output_shapes
from plainnet.nets.network import Network
from plainnet.nets.pooling import StagePool
from plainnet.options import Runtime

PROTOCOLS = ("center", "flip", "ten-crop", "dense", "multi-crop")
_GRID = 5


def papers_scales(preprocessing: Preprocessing) -> tuple[int, ...]:
    """VGG, section 4.2: the ends and middle of a jittered range, else S - 32, S and S + 32."""
    low, high = preprocessing.scales or (preprocessing.size, preprocessing.size)
    if low == high:
        step = round(32 * preprocessing.size / 224)
        low = max(preprocessing.size, low - step)
        high = high + step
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


def dense_logits(net: Network, images: Tensor, size: int) -> Tensor:
    """VGG, section 3.2: the dense layers act as convolutions on the whole last map, and their scores are averaged."""
    if isinstance(net.avgpool, StagePool):  # which takes a whole image as it is
        return net(images)
    features = [layer for layer in net.describe() if layer.path.startswith("features")]
    side = output_shapes(features, size)[-1][-1]  # of the last map, for an input of the training size
    maps = net.features(images)
    # (image, row, column, channel, side, side)
    windows = maps.unfold(2, side, 1).unfold(3, side, 1).permute(0, 2, 3, 1, 4, 5)
    scores = net.classifier(accelerate(net.avgpool)(windows.flatten(0, 2).contiguous()).flatten(1))
    return scores.unflatten(0, (len(images), -1)).mean(1)


def run_protocol(
    model: Model, images: Sequence[ImageSource], protocol: str, scales: Sequence[int], runtime: Runtime
) -> Iterator[Inferred]:
    """Activated outputs, averaged over views and scales. An image that has changed or gone is skipped."""
    net = accelerate(model.net, runtime.precision)
    preprocessing = model.preprocessing

    def forward(inputs: Tensor) -> Tensor:
        logits = dense_logits(net, inputs, preprocessing.size) if protocol == "dense" else net(inputs)
        return model.task.activate(model.checked(logits))

    def all_views(source: ImageSource) -> Views:
        try:
            decoded = np.asarray(preprocessing.open(source, max(scales))) if len(scales) > 1 else source
            counted = [
                view
                for scale in scales
                for view in views(preprocessing.rescale(decoded, scale), preprocessing, protocol)
            ]
        except ChangedImageError as error:
            return error
        whole = sum(count for count, _ in counted)
        return [(count / whole, pixels) for count, pixels in counted]

    return infer(model, forward, images, all_views, runtime)

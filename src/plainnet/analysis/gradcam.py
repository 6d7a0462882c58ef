"""Grad-CAM (Selvaraju et al., 2017): where in an image the evidence for a class lies."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.arguments import type_checked
from plainnet.data.images import ImageSource
from plainnet.errors import PlainnetError, UnknownLevelsError
from plainnet.files import write_file
from plainnet.model import Model
from plainnet.model.infer import expand, levels_of, with_levels
from plainnet.model.loading import ModelSource, as_model
from plainnet.nets.layers import ACTIVATIONS, output_shapes
from plainnet.nets.taps import Taps
from plainnet.options import Runtime
from plainnet.outputs import MAKER, output_path
from plainnet.parallel import shared

_SMALLEST_MAP = 4
_SMALLEST_PICTURE = 224


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    label: str
    index: int
    probability: float
    layer: str
    pixels: np.ndarray = field(repr=False)
    """What the network saw: uint8 (size, size, 3)."""
    heat: np.ndarray = field(repr=False)
    """The evidence at each of those pixels: float32 (size, size), from 0 to 1."""

    def picture(self) -> Image.Image:
        """The image, and beside it the same in grey under the heat."""
        from matplotlib import colormaps

        grey = np.asarray(Image.fromarray(self.pixels).convert("L"))[..., None]
        heated = 0.45 * grey + 0.55 * colormaps["inferno"](self.heat, bytes=True)[..., :3]
        both = np.hstack([self.pixels, heated.round().astype(np.uint8)])
        zoom = -(-_SMALLEST_PICTURE // len(self.heat))
        return Image.fromarray(both.repeat(zoom, 0).repeat(zoom, 1))

    @type_checked()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `picture()` as a PNG file."""
        (notes := PngImagePlugin.PngInfo()).add_text("Software", MAKER)
        self.picture().save(content := io.BytesIO(), "PNG", pnginfo=notes)
        write_file(output_path(path, ".png", "The picture's name"), content.getvalue())


@type_checked("image")
def explain(
    model: Model | ModelSource,
    image: ImageSource,
    *,
    label: str | int | None = None,
    layer: str | None = None,
    precision: str = "exact",
    threads: int | None = None,
) -> Explanation:
    """The evidence for `label` (a name, wnid or index; by default the likeliest class) in the maps of `layer`."""
    model = as_model(model)
    images = expand(image)
    if len(images) != 1 or images[0].in_folder:
        raise PlainnetError("explain takes one image, not a folder or a list.")
    labels = None if label is None else torch.tensor([_index(model, label)])
    runtime = Runtime(precision=precision, threads=threads)
    try:
        pixels = model.preprocessing.pixels([image := images[0].source])
    except UnknownLevelsError:
        pixels = with_levels(model, levels_of(images, runtime)).preprocessing.pixels([image])
    return explain_batch(model, pixels, labels, layer, runtime)[0]


def explain_batch(
    model: Model, pixels: Tensor, labels: Tensor | None, layer: str | None, runtime: Runtime
) -> list[Explanation]:
    """Gradients go only as far as the layer's maps, so the weights may be frozen and are left as they were."""
    layer = _choose_layer(model, layer)
    taps = model.accelerated(Taps(model.net, [layer, list(model.net.layers(nn.Module))[-1]]), runtime, len(pixels))
    before, after = taps.stretches.values()
    with torch.inference_mode(False), model.inference(runtime), shared(_frozen, model.net):
        maps = before(model.inputs(pixels)).requires_grad_()
        with torch.enable_grad():
            logits = model.checked(after(maps))
            labels = logits.argmax(1) if labels is None else labels.clone()
            (gradients,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), maps)
        heat = (gradients.mean((2, 3), keepdim=True) * maps).sum(1, keepdim=True).relu()
        heat = F.interpolate(heat, pixels.shape[1:3], mode="bilinear")[:, 0].cpu()
        heat /= heat.amax((1, 2), keepdim=True).clamp(min=1e-30)
        probabilities = model.task.activate(logits)
    return [
        Explanation(
            label=model.classes[index],
            index=index,
            probability=float(probabilities[row, index]),
            layer=layer,
            pixels=pixels[row].numpy(),
            heat=heat[row].numpy(),
        )
        for row, index in enumerate(labels.tolist())
    ]


@contextmanager
def _frozen(net: nn.Module) -> Iterator[None]:
    """The engine's backward pass finds the gradient of every weight that requires one, wanted or not."""
    with ExitStack() as undo:
        for weight in (weight for weight in net.parameters() if weight.requires_grad):
            undo.callback(weight.requires_grad_(False).requires_grad_, True)
        yield


def _index(model: Model, label: str | int) -> int:
    is_number = not isinstance(label, str) or (label.isdecimal() and label not in model.classes)
    if is_number and 0 <= int(label) < len(model.classes):
        return int(label)
    return model.indices([str(label)], "The request")[0]


def _choose_layer(model: Model, name: str | None) -> str:
    """By default the last activation whose maps are large enough to show a place."""
    layers = model.net.describe()
    shapes = output_shapes(layers, model.preprocessing.size)
    maps = [(layer, shape[-1]) for layer, shape in zip(layers, shapes, strict=True) if len(shape) > 1]
    if name is None:
        activations = [(layer.name, side) for layer, side in maps if layer.kind in ACTIVATIONS] or [(layers[0].name, 0)]
        return next((name for name, side in reversed(activations) if side >= _SMALLEST_MAP), activations[0][0])
    if name not in (names := [layer.name for layer, _ in maps]):
        raise PlainnetError(
            f"Grad-CAM needs a layer with maps, and {name!r} is not one. Choose from: {', '.join(names)}."
        )
    return name

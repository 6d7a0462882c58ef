"""Grad-CAM (Selvaraju et al., 2017): where in an image the evidence for a class lies."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.arguments import type_checked
from plainnet.errors import PlainnetError, UnknownLevelsError, UnreadableImageError
from plainnet.files import write_file
from plainnet.model import Model
from plainnet.model.infer import Named, expand, is_collection, levels_of, with_levels
from plainnet.model.loading import AnyModel, as_model
from plainnet.model.model import Images
from plainnet.nets.layers import ACTIVATIONS, output_shapes
from plainnet.nets.taps import Taps
from plainnet.options import Runtime
from plainnet.outputs import as_png, output_path
from plainnet.parallel import shared
from plainnet.terminal import warn

_SMALLEST_MAP = 4
_SMALLEST_PICTURE = 224


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    label: str
    index: int
    probability: float | None = None
    value: float | None = None
    """In place of the probability, for a regression."""
    path: str | None = None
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
        write_file(output_path(path, ".png", "The picture's name"), as_png(self.picture()))

    def _repr_png_(self) -> bytes:
        """For a notebook."""
        return as_png(self.picture())


@type_checked("image")
def explain(
    model: AnyModel,
    image: Images,
    *,
    label: str | int | None = None,
    layer: str | None = None,
    precision: str = "exact",
    threads: int | None = None,
) -> Explanation | list[Explanation]:
    """The evidence for `label` (a name, wnid or index; by default the likeliest class) in the maps of `layer`.

    Several images, or a folder, give a list.
    """
    found = list(
        explanations(as_model(model), expand(image), label, layer, Runtime(precision=precision, threads=threads))
    )
    return found if is_collection(image) else found[0]


def explanations(
    model: Model, images: list[Named], label: str | int | None, layer: str | None, runtime: Runtime
) -> Iterator[Explanation]:
    """One at a time. A file in a folder that cannot be read is skipped."""
    index = None if label is None else _index(model, label)
    layer = _choose_layer(model, layer)
    model = replace(model, single_use=model.single_use and len(images) == 1)

    def view(image: Named) -> Tensor:
        nonlocal model
        try:
            return model.preprocessing.pixels([image.source])
        except UnknownLevelsError:
            model = with_levels(model, levels_of(images, runtime, model.preprocessing.channels))
            return model.preprocessing.pixels([image.source])

    for image in images:
        try:
            pixels = view(image)
        except UnreadableImageError as error:
            if not image.in_folder:
                raise
            warn(f"Skipped {error.name}: {error.reason}.")
        else:
            labels = None if index is None else torch.tensor([index])
            yield replace(explain_batch(model, pixels, labels, layer, runtime)[0], path=image.path)


def explain_batch(
    model: Model, pixels: Tensor, labels: Tensor | None, layer: str | None, runtime: Runtime
) -> list[Explanation]:
    """Gradients go only as far as the layer's maps, so the weights may be frozen and are left as they were."""
    layer = _choose_layer(model, layer)
    last = list(model.net.layers(nn.Module))[-1]
    taps = model.accelerated(Taps(model.net, [layer, last]), runtime, len(pixels))
    with torch.inference_mode(False), model.inference(runtime), shared(_frozen, model.net):
        with torch.enable_grad():
            maps, logits = taps(model.inputs(pixels), leaf=layer).values()
            logits = model.checked(logits)
            likeliest = logits.argmax(1) * (model.task.output == "probability")  # of values, the first
            labels = likeliest if labels is None else labels.clone()
            (gradients,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), maps)
        heat = (gradients.mean((2, 3), keepdim=True) * maps).sum(1, keepdim=True).relu()
        heat = F.interpolate(heat, pixels.shape[1:3], mode="bilinear")[:, 0].cpu()
        heat /= heat.amax((1, 2), keepdim=True).clamp(min=1e-30)
        outputs = model.task.activate(logits.detach())
    return [
        Explanation(
            label=model.classes[index],
            index=index,
            **{model.task.output: float(outputs[row, index])},  # type: ignore[arg-type]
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

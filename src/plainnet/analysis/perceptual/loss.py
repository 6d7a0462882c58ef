"""Feature and Gram losses (Gatys et al., 2016; Johnson et al., 2016)."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.analysis.perceptual.base import Comparison, Target
from plainnet.arguments import type_checked
from plainnet.data.preprocessing import from_rgb
from plainnet.engine import accelerate_lending
from plainnet.engine.perceptual import gram, widened
from plainnet.errors import PlainnetError, check_choice
from plainnet.model.loading import AnyModel, as_model
from plainnet.nets.layers import ACTIVATIONS, Layer, minimum_size, up_to
from plainnet.nets.taps import Taps

Layers = str | Iterable[str] | Mapping[str, float]
_DISTANCES = {"l2": F.mse_loss, "l1": F.l1_loss}
_REDUCTIONS = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}
_GRAM = "Gram of "


class PerceptualLoss(Comparison):
    """The distance between two batches of images, (N, 3, height, width) in 0..1, as a trained network sees them.

    The loss sums the mean distance between the maps of `layers` and between the Gram matrices of `gram_layers`. Each
    is a name, a list of names, or a dict of names and weights. With neither, `layers` is the last activation of each
    of the first four stages. The module keeps a frozen copy of the network, up to the deepest layer that it needs.
    """

    @type_checked()
    def __init__(
        self,
        model: AnyModel = "vgg16",
        layers: Layers | None = None,
        gram_layers: Layers | None = None,
        *,
        distance: str = "l2",
        pooling: str = "max",
        reduction: str = "mean",
        value_range: tuple[float, float] = (0, 1),
        precision: str = "exact",
    ) -> None:
        super().__init__(value_range, precision)
        check_choice("distance", distance, _DISTANCES)
        check_choice("pooling", pooling, ("max", "average"))
        check_choice("reduction", reduction, _REDUCTIONS)
        model = as_model(model)
        described = model.net.describe()
        self.layers = _weights(_stage_ends(described) if layers is None and gram_layers is None else layers)
        self.gram_layers = _weights(gram_layers)
        self.distance = distance
        self.reduction = reduction
        for name in self.gram_layers:
            check_choice("Gram layer", name, [layer.name for layer in described if layer.path.startswith("features")])
        taps = Taps(model.net, [*self.layers, *self.gram_layers])
        for stretch in taps.stretches.values() if pooling == "average" else ():
            for key, pool in list(stretch.named_children()):
                if isinstance(pool, nn.MaxPool2d):
                    setattr(stretch, key, nn.AvgPool2d(pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode))
        self.taps = accelerate_lending(taps, precision)
        self.minimum_size = minimum_size(up_to(described, taps.names[-1]))
        self.normalise_as(model.preprocessing.mean, model.preprocessing.std, next(model.net.parameters()).device)

    def describe(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.taps(from_rgb(self.normalised(images), self.taps))
        grams = {_GRAM + name: gram(maps[name], self.workspace) for name in self.gram_layers}
        return {name: maps[name] for name in self.layers} | grams

    def target(self, content: Tensor | None = None, *, style: Tensor | None = None) -> Target:
        """Give this in place of the targets. `layers` are set against `content`, and `gram_layers` against `style`.

        Without a style, the content serves for both.
        """
        if (content is None and (self.layers or style is None)) or (style is not None and not self.gram_layers):
            raise PlainnetError("target takes content for the loss's layers, and a style for its gram_layers.")
        batches = [batch for batch in (content, style) if batch is not None]
        values: dict[str, Tensor] = {}
        for batch in batches:
            with torch.no_grad():
                self.check(batch)
                with self.working_on(batch):
                    found = self.describe(batch)
            values |= {name: own for name, own in found.items() if name not in values or name.startswith(_GRAM)}
        if len({len(batch) for batch in batches} - {1}) > 1:
            raise PlainnetError(
                f"There are {len(batches[0])} contents and {len(batches[1])} styles. Give as many, or one."
            )
        return self.kept(values, max(map(len, batches)), tuple(batches[0].shape[2:]) if self.layers else None)

    def forward(self, images: Tensor, targets: Tensor | Target) -> Tensor:
        """In float32. One target may serve a whole batch, and Gram layers alone allow it another size."""
        with self.working_on(images):
            ours, theirs = self.both(images, targets, same_size=bool(self.layers))
        weights = self.layers | {_GRAM + name: weight for name, weight in self.gram_layers.items()}
        terms = []
        for name, weight in weights.items():
            a, b = torch.broadcast_tensors(widened(ours[name]), widened(theirs[name]))
            distances = _DISTANCES[self.distance](a, b, reduction="none")
            terms.append(weight * distances.mean(tuple(range(1, distances.ndim))))
        return _REDUCTIONS[self.reduction](torch.stack(torch.broadcast_tensors(*terms)).sum(0))  # type: ignore[operator]


def _weights(layers: Layers | None) -> dict[str, float]:
    if isinstance(layers, Mapping):
        return {name: float(weight) for name, weight in layers.items()}
    return dict.fromkeys([layers] if isinstance(layers, str) else layers or (), 1.0)


def _stage_ends(layers: list[Layer]) -> list[str]:
    """The last activation before each of the first four pools."""
    marks = [layer for layer in layers if layer.kind in (*ACTIVATIONS, "pool")]
    return [layer.name for layer, after in pairwise(marks) if layer.kind != "pool" and after.kind == "pool"][:4]

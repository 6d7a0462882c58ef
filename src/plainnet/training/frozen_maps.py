"""Fine-tune from the maps of the frozen stages, which are computed for a few views of each image and kept."""

import math

import torch
from torch import Tensor

from plainnet.data.batches import Batch, Batches
from plainnet.engine import accelerate
from plainnet.model import Model
from plainnet.nets.layers import Layer, minimum_size, output_shapes, pooled_stages
from plainnet.nets.taps import Output
from plainnet.options import Runtime
from plainnet.training.recipes import Recipe

_MOST_BYTES = 2 << 30


def last_frozen_pool(layers: list[Layer], recipe: Recipe) -> str | None:
    """The last that has only frozen layers before it, and no stage that the pooled head reads."""
    found = None
    stages = pooled_stages(layers)
    for layer in layers if recipe.kept_views and stages else ():
        if layer.kind in ("conv", "batch_norm") and layer.name not in recipe.frozen:
            break
        found = layer.name if layer.kind == "pool" else found
        if layer.name == stages[0]:
            break
    return found


class FrozenMaps:
    """Epochs take the views in turn. Each view is an epoch's augmented images, so it follows from the seed."""

    def __init__(self, model: Model, pool: str, batches: Batches, recipe: Recipe, runtime: Runtime) -> None:
        self.model = model
        self.batches = batches
        self.front = accelerate(Output(model.net, pool), runtime.precision, frozen=True)
        layers = model.net.describe()
        place = [layer.name for layer in layers].index(pool)
        channels, side, _ = output_shapes(layers, model.preprocessing.size)[place]
        step = minimum_size(layers[place + 1 :])
        self.crop = side if recipe.map_crop == 1 else min(side, step * max(3, round(recipe.map_crop * side / step)))
        self.dtype = torch.bfloat16 if runtime.precision == "fast" else torch.float32
        self.shape = len(batches.pixels), side, side, channels
        # Without room for all its views, or where others share the work, nothing is kept.
        fits = recipe.kept_views * math.prod(self.shape) * self.dtype.itemsize <= _MOST_BYTES
        self.views = recipe.kept_views if fits and runtime.device == "cpu" and runtime.processes == 1 else 0
        self.kept: dict[int, Tensor] = {}

    def __call__(self, batch: Batch, epoch: int) -> Tensor:
        """A random square of each image's maps."""
        maps = self._view(epoch % self.views)[batch.rows] if self.views else self._compute(batch)
        corners = torch.randint(self.shape[1] - self.crop + 1, (len(maps), 2)).tolist()
        squares = [own[top:, left:][: self.crop, : self.crop] for own, (top, left) in zip(maps, corners, strict=True)]
        return torch.stack(squares).float().permute(0, 3, 1, 2)

    def _view(self, view: int) -> Tensor:
        if view not in self.kept:
            maps = torch.empty(self.shape, dtype=self.dtype)
            for batch in self.batches.epoch(view):
                maps[batch.rows] = self._compute(batch).to(self.dtype)
            self.kept[view] = maps
        return self.kept[view]

    @torch.no_grad()
    def _compute(self, batch: Batch) -> Tensor:
        return self.front(self.model.inputs(batch.pixels, in_place=True)).permute(0, 2, 3, 1)

"""Learned perceptual image patch similarity (Zhang et al., 2018), version 0.1."""

import os

import torch
from torch import Tensor

from plainnet.analysis.perceptual.base import Comparison, Target, authors_weights, imagenet_backbone
from plainnet.arguments import type_checked
from plainnet.data.known import LPIPS_WEIGHTS
from plainnet.engine import accelerate_lending
from plainnet.engine.perceptual import unit_distance
from plainnet.errors import check_choice
from plainnet.model.assumptions import IMAGENET
from plainnet.model.loading import AnyModel
from plainnet.nets.layers import minimum_size, up_to
from plainnet.nets.taps import Taps

_BACKBONES = {"vgg": "vgg16", "alex": "alexnet"}
CHANNELS = {
    "vgg": {"relu1_2": 64, "relu2_2": 128, "relu3_3": 256, "relu4_3": 512, "relu5_3": 512},
    "alex": {"relu1": 64, "relu2": 192, "relu3": 384, "relu4": 256, "relu5": 256},
}


class LPIPS(Comparison):
    """How unlike two batches of images (N, 3, height, width) look, as (N,). Zero means the same.

    `net` is "vgg" or "alex". `weights` is the authors' file of linear layers, and `backbone` holds the network's
    ImageNet weights. Both are downloaded unless given. `value_range` is the images' black and white.
    """

    weights: Tensor

    @type_checked()
    def __init__(
        self,
        net: str = "vgg",
        weights: str | os.PathLike[str] | None = None,
        *,
        backbone: AnyModel | None = None,
        value_range: tuple[float, float] = (0, 1),
        precision: str = "exact",
    ) -> None:
        super().__init__(value_range, precision)
        check_choice("LPIPS net", net, _BACKBONES)
        self.channels = CHANNELS[net]
        shapes = {f"lin{index}.model.1.weight": (1, count, 1, 1) for index, count in enumerate(self.channels.values())}
        linear = authors_weights(weights, LPIPS_WEIGHTS, f"{net}.pth", dict(shapes), f"LPIPS({net!r})")
        deepest = list(self.channels)[-1]
        model = imagenet_backbone(backbone, _BACKBONES[net], deepest, f"LPIPS({net!r})")
        self.taps = accelerate_lending(Taps(model.net, self.channels), precision)
        self.minimum_size = minimum_size(up_to(model.net.describe(), deepest))
        self.normalise_as(*IMAGENET, device := next(model.net.parameters()).device)
        self.register_buffer("weights", torch.cat(linear).to(device))

    def forward(self, images: Tensor, targets: Tensor | Target) -> Tensor:
        """One image may stand for a whole batch. Gradients reach both."""
        with self.working_on(images):
            ours, theirs = self.both(images, targets)
            layers = zip(self.channels, self.weights.split(list(self.channels.values())), strict=True)
            return torch.stack(
                [unit_distance(ours[name], theirs[name], own, self.workspace) for name, own in layers]
            ).sum(0)

"""Deep image structure and texture similarity (Ding et al., 2020)."""

import os

import torch
from torch import Tensor, nn

from plainnet.analysis.perceptual.base import Comparison, Target, authors_weights, imagenet_backbone
from plainnet.analysis.perceptual.lpips import CHANNELS
from plainnet.arguments import type_checked
from plainnet.data.known import DISTS_WEIGHTS
from plainnet.engine import accelerate_lending
from plainnet.engine.perceptual import l2_pool, paired_moments
from plainnet.model.assumptions import IMAGENET
from plainnet.model.loading import AnyModel
from plainnet.nets.taps import Taps

_STABILISER = 1e-6


class DISTS(Comparison):
    """How unlike two batches of images (N, 3, height, width) look, as (N,). Two patches of one texture are alike.

    `weights` is the authors' weights.pt. The other arguments are those of `LPIPS`.
    """

    weights: Tensor
    minimum_size = 1

    @type_checked()
    def __init__(
        self,
        weights: str | os.PathLike[str] | None = None,
        *,
        backbone: AnyModel | None = None,
        value_range: tuple[float, float] = (0, 1),
        precision: str = "exact",
    ) -> None:
        super().__init__(value_range, precision)
        shapes = dict.fromkeys(("alpha", "beta"), (1, 3 + sum(CHANNELS["vgg"].values()), 1, 1))
        both = torch.stack(authors_weights(weights, DISTS_WEIGHTS, "weights.pt", dict(shapes), "DISTS"))
        model = imagenet_backbone(backbone, "vgg16", "relu5_3", "DISTS")
        stages = [
            nn.Sequential(*(layer for layer in stretch.modules() if isinstance(layer, nn.Conv2d | nn.ReLU)))
            for stretch in Taps(model.net, CHANNELS["vgg"]).stretches.values()
        ]
        self.taps = accelerate_lending(nn.ModuleList(stages), precision)
        self.normalise_as(*IMAGENET, device := next(model.net.parameters()).device)
        self.register_buffer("weights", (both / both.sum()).to(device))

    def describe(self, images: Tensor) -> dict[str, Tensor]:
        """The pixels themselves, and VGG16's stages with its max pools replaced by ones that do not alias."""
        black, white = self.value_range
        maps = {"pixels": (images.to(self.mean.dtype).expand(-1, 3, -1, -1) - black) / (white - black)}
        x = self.normalised(images)
        for name, stage in zip(CHANNELS["vgg"], self.taps, strict=True):
            maps[name] = x = stage(l2_pool(x, self.workspace) if len(maps) > 1 else x)
        return maps

    def forward(self, images: Tensor, targets: Tensor | Target) -> Tensor:
        """One image may stand for a whole batch. Gradients reach both."""
        with self.working_on(images):
            ours, theirs = self.both(images, targets)
            moments = torch.cat([paired_moments(ours[name], theirs[name], self.workspace) for name in ours], 2)
        mean_a, mean_b, variance_a, variance_b, variance_of_gap = moments
        # One less each of the paper's two similarities, in a form that is exactly zero for equal maps.
        texture = (mean_a - mean_b).square() / (mean_a.square() + mean_b.square() + _STABILISER)
        structure = variance_of_gap / (variance_a + variance_b + _STABILISER)
        return (texture * self.weights[0] + structure * self.weights[1]).sum(1)

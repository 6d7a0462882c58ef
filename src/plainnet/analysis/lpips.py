"""Learned perceptual image patch similarity (Zhang et al., 2018), version 0.1."""

import math
import os
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from plainnet.analysis.perceptual import check_images
from plainnet.arguments import type_checked
from plainnet.cache import cache_folder
from plainnet.data.known import LPIPS_WEIGHTS
from plainnet.engine import accelerate, cuda
from plainnet.engine.distance import unit_distance
from plainnet.errors import PlainnetError, check_choice
from plainnet.files import user_path
from plainnet.model import Model
from plainnet.model.checkpoints import read_pytorch_file
from plainnet.model.loading import ModelSource, as_model, load_public
from plainnet.nets.architectures import find_architecture
from plainnet.nets.layers import minimum_size, unroll, up_to
from plainnet.nets.taps import Taps
from plainnet.options import PRECISIONS

_BACKBONES = {"vgg": "vgg16", "alex": "alexnet"}
_CHANNELS = {
    "vgg": {"relu1_2": 64, "relu2_2": 128, "relu3_3": 256, "relu4_3": 512, "relu5_3": 512},
    "alex": {"relu1": 64, "relu2": 192, "relu3": 384, "relu4": 256, "relu5": 256},
}
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)


class LPIPS(nn.Module):
    """How unlike two batches of images (N, 3, height, width) look, as (N,). Zero means the same.

    `net` is "vgg" or "alex". `weights` is the authors' file of linear layers, and `backbone` holds the network's
    ImageNet weights. Both are downloaded unless given. `value_range` is the images' black and white.
    """

    gain: Tensor
    offset: Tensor
    weights: Tensor

    @type_checked()
    def __init__(
        self,
        net: str = "vgg",
        weights: str | os.PathLike[str] | None = None,
        *,
        backbone: Model | ModelSource | None = None,
        value_range: tuple[float, float] = (0, 1),
        precision: str = "exact",
    ) -> None:
        super().__init__()
        check_choice("LPIPS net", net, _BACKBONES)
        check_choice("precision", precision, PRECISIONS)
        if len(value_range) != 2 or not -math.inf < value_range[0] < value_range[1] < math.inf:
            raise PlainnetError(f"value_range must be black and then a larger white, not {value_range}.")
        self.value_range = black, white = value_range
        self.channels = _CHANNELS[net]
        linear = _read_linear_layers(_fetch(net) if weights is None else user_path(weights), net)

        model = load_public(_BACKBONES[net]) if backbone is None else as_model(backbone)
        deepest = list(self.channels)[-1]
        layers = up_to(unroll(find_architecture(_BACKBONES[net]), 1), deepest)
        if up_to(model.net.describe(), deepest) != layers:
            raise PlainnetError(f"The backbone of LPIPS({net!r}) must have the convolutions of {_BACKBONES[net]}.")
        # In float16 the gradient of a mean over so many pixels would vanish.
        if torch.cuda.is_available() and cuda.sixteen_bit_type() is torch.float16 and precision == "fast":
            precision = "exact"
        self.precision = precision
        self.taps = accelerate(Taps(model.net, self.channels), precision, frozen=True)
        self.minimum_size = minimum_size(layers)

        device = next(model.net.parameters()).device
        mean, std = torch.tensor([_MEAN, _STD], device=device).view(2, 3, 1, 1)
        self.register_buffer("gain", 1 / (std * (white - black)), persistent=False)
        self.register_buffer("offset", -black * self.gain - mean / std, persistent=False)
        self.register_buffer("weights", linear.to(device))

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """One image may stand for a whole batch. Gradients reach both."""
        check_images("LPIPS", images, targets, self.minimum_size, self.value_range)
        is_halved = self.precision == "fast" and cuda.is_on_card(images)  # so that the maps stay in 16 bits
        with torch.autocast(images.device.type, torch.bfloat16) if is_halved else nullcontext():
            theirs = self.taps(self._normalise(targets))  # first, as it seldom keeps maps for a backward pass
            ours = self.taps(self._normalise(images))
        layers = zip(self.channels, self.weights.split(list(self.channels.values())), strict=True)
        return torch.stack([unit_distance(ours[name], theirs[name], weights) for name, weights in layers]).sum(0)

    def _normalise(self, images: Tensor) -> Tensor:
        x = torch.addcmul(self.offset, images.to(self.gain.dtype), self.gain)
        return x.contiguous(memory_format=torch.channels_last)


def _fetch(net: str) -> Path:
    from plainnet.data.download import fetch

    file = f"{net}.pth"
    return fetch(LPIPS_WEIGHTS.url + file, LPIPS_WEIGHTS.files[file], cache_folder() / "weights" / f"lpips-{file}")


def _read_linear_layers(path: Path, net: str) -> Tensor:
    """A weight for each channel of each layer, end to end."""
    if not path.is_file():
        raise PlainnetError(f"There is no file of LPIPS weights at '{path}'.")
    tensors = read_pytorch_file(path)
    shapes = {f"lin{index}.model.1.weight": (1, count, 1, 1) for index, count in enumerate(_CHANNELS[net].values())}
    if any(name not in tensors or tensors[name].shape != shape for name, shape in shapes.items()):
        raise PlainnetError(f"{path} lacks the linear layers of LPIPS({net!r}). Give the authors' {net}.pth.")
    weights = torch.cat([tensors[name].detach().flatten().float() for name in shapes])
    if not weights.isfinite().all():
        raise PlainnetError(f"{path} is damaged: its weights are NaN or infinite.")
    return weights

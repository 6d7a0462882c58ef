"""Feature and Gram losses (Gatys et al., 2016; Johnson et al., 2016)."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.arguments import type_checked
from plainnet.data.preprocessing import from_rgb
from plainnet.engine import accelerate
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.model.loading import ModelSource, as_model
from plainnet.nets.layers import ACTIVATIONS, Layer, minimum_size, up_to
from plainnet.nets.taps import Taps

Layers = str | Iterable[str] | Mapping[str, float]
_DISTANCES = {"l2": F.mse_loss, "l1": F.l1_loss}
_SLIGHT_OVERSHOOT = 0.25
_WILD_OVERSHOOT = 16.0


class PerceptualLoss(nn.Module):
    """The distance between two batches of images, (N, 3, height, width) in 0..1, as a trained network sees them.

    The loss sums the mean distance between the maps of `layers` and between the Gram matrices of `gram_layers`. Each
    is a name, a list of names, or a dict of names and weights. With neither, `layers` is the last activation of each
    of the first four stages. The module keeps a frozen copy of the network, up to the deepest layer that it needs.
    """

    mean: Tensor
    std: Tensor

    @type_checked()
    def __init__(
        self,
        model: Model | ModelSource = "vgg16",
        layers: Layers | None = None,
        gram_layers: Layers | None = None,
        *,
        distance: str = "l2",
        precision: str = "exact",
    ) -> None:
        super().__init__()
        check_choice("distance", distance, _DISTANCES)
        model = as_model(model)
        described = model.net.describe()
        self.layers = _weights(_stage_ends(described) if layers is None and gram_layers is None else layers)
        self.gram_layers = _weights(gram_layers)
        self.distance = distance
        for name in self.gram_layers:
            check_choice("Gram layer", name, [layer.name for layer in described if layer.path.startswith("features")])
        self.taps = accelerate(Taps(model.net, [*self.layers, *self.gram_layers]), precision, frozen=True)
        deepest = self.taps.names[-1]
        self.minimum_size = minimum_size(up_to(described, deepest))
        for name in ("mean", "std"):
            figures = torch.tensor(getattr(model.preprocessing, name), device=next(model.net.parameters()).device)
            self.register_buffer(name, figures.view(3, 1, 1))

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """A float32 scalar. One target may serve a whole batch, and Gram layers alone allow it another size."""
        check_images("PerceptualLoss", images, targets, self.minimum_size, same_size=bool(self.layers))
        ours, theirs = (
            self.taps(from_rgb((batch.to(self.mean.dtype) - self.mean) / self.std, self.taps))
            for batch in (images, targets)
        )
        with torch.autocast(images.device.type, enabled=False):  # 16-bit sums over a whole map overflow
            terms = [(weight, _widen(ours[name]), _widen(theirs[name])) for name, weight in self.layers.items()]
            terms += [(weight, _gram(ours[name]), _gram(theirs[name])) for name, weight in self.gram_layers.items()]
            distance = _DISTANCES[self.distance]
            return torch.stack([weight * distance(*torch.broadcast_tensors(a, b)) for weight, a, b in terms]).sum()


def check_images(
    owner: str,
    images: Tensor,
    targets: Tensor,
    minimum_size: int,
    value_range: tuple[float, float] = (0, 1),
    same_size: bool = True,
) -> None:
    batches = images, targets
    for batch in batches:
        if not isinstance(batch, Tensor) or batch.ndim != 4 or batch.shape[1] not in (1, 3) or not len(batch):
            shape = tuple(batch.shape) if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
            raise PlainnetError(f"{owner} takes tensors shaped (N, 3 or 1, height, width), not {shape}.")
        if min(batch.shape[2:]) < minimum_size:
            raise PlainnetError(f"These layers need images of at least {minimum_size} pixels a side.")
    if images.device != targets.device:
        raise PlainnetError(f"The two batches must be on one device, but are on {images.device} and {targets.device}.")

    black, white = value_range
    ends = [end.float() for batch in batches for end in batch.detach().aminmax()]
    spans = torch.stack(ends).view(2, 2).tolist()  # read at once, as each reading makes a card wait
    overshoots = [max(black - least, most - white) / (white - black) for least, most in spans]
    # A generator's output may stray, but then the other image does not.
    is_wild = any(o > _WILD_OVERSHOOT and not b.requires_grad for o, b in zip(overshoots, batches, strict=True))
    if is_wild or min(overshoots) > _SLIGHT_OVERSHOOT:
        found = " and ".join(f"{least:.3g}..{most:.3g}" for least, most in spans)
        raise PlainnetError(
            f"{owner} takes images in {black:g}..{white:g} and normalises them itself, but these span {found}."
        )
    counts_differ = len(images) != len(targets) and 1 not in (len(images), len(targets))
    if counts_differ or (same_size and images.shape[2:] != targets.shape[2:]):
        raise PlainnetError(f"The two batches must be alike, but are {tuple(images.shape)} and {tuple(targets.shape)}.")


def _weights(layers: Layers | None) -> dict[str, float]:
    if isinstance(layers, Mapping):
        return {name: float(weight) for name, weight in layers.items()}
    return dict.fromkeys([layers] if isinstance(layers, str) else layers or (), 1.0)


def _stage_ends(layers: list[Layer]) -> list[str]:
    """The last activation before each of the first four pools."""
    marks = [layer for layer in layers if layer.kind in (*ACTIVATIONS, "pool")]
    return [layer.name for layer, after in pairwise(marks) if layer.kind != "pool" and after.kind == "pool"][:4]


def _widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _gram(maps: Tensor) -> Tensor:
    """(N, C, C), divided by the C x H x W values of one image."""
    rows = _widen(maps).flatten(2)
    return rows @ rows.transpose(1, 2) / rows[0].numel()

"""What the perceptual loss and the metrics share: checking and normalising images, and targets that are kept."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plainnet.cache import cache_folder
from plainnet.data.known import Download
from plainnet.engine import cuda, workspace_of
from plainnet.engine.cpu.memory import Workspace
from plainnet.errors import PlainnetError, check_choice
from plainnet.files import user_path
from plainnet.model import Model
from plainnet.model.loading import AnyModel, as_model, load_public
from plainnet.model.pytorch_files import read_pytorch_file
from plainnet.nets.architectures import find_architecture
from plainnet.nets.layers import unroll, up_to
from plainnet.options import PRECISIONS

_SLIGHT_OVERSHOOT = 0.25
_WILD_OVERSHOOT = 16.0


@dataclass(frozen=True, eq=False)
class Target:
    """What `target` worked out from some images. It needs no gradient."""

    maker: tuple[Any, ...] = field(repr=False)
    values: dict[str, Tensor] = field(repr=False)
    images: int
    size: tuple[int, ...] | None
    """None if images of any size can be set against it."""


class Comparison(nn.Module):
    """A subclass sets `taps`, which is a lending stand-in, and `minimum_size`."""

    taps: Any
    minimum_size: int
    mean: Tensor
    std: Tensor

    def __init__(self, value_range: tuple[float, float], precision: str) -> None:
        super().__init__()
        check_choice("precision", precision, PRECISIONS)
        if len(value_range) != 2 or not -math.inf < value_range[0] < value_range[1] < math.inf:
            raise PlainnetError(f"value_range must be black and then a larger white, not {value_range}.")
        self.value_range = value_range
        self.precision = precision
        self._identity = type(self).__name__, os.urandom(8)  # which a copy keeps

    def normalise_as(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        for name, figures in {"mean": mean, "std": std}.items():
            self.register_buffer(name, torch.tensor(figures, device=device).view(3, 1, 1))

    def normalised(self, images: Tensor) -> Tensor:
        black, white = self.value_range
        gain = 1 / (self.std * (white - black))
        normalised = torch.addcmul(-black * gain - self.mean / self.std, images.to(gain.dtype), gain)
        return normalised.contiguous(memory_format=torch.channels_last)

    @property
    def workspace(self) -> Workspace:
        return workspace_of(self.taps)

    @contextmanager
    def working_on(self, images: Tensor) -> Iterator[None]:
        """On a card under `fast`, maps stay in bfloat16. In float16 the gradient of a mean of so many would vanish."""
        is_fast = self.precision == "fast" and cuda.is_on_card(images)
        is_halved = is_fast and cuda.sixteen_bit_type() is torch.bfloat16
        # Any autocast keeps the engine from choosing float16 for itself, and one to float32 does nothing else.
        casting = (
            torch.autocast(images.device.type, torch.bfloat16 if is_halved else torch.float32) if is_fast else None
        )
        with self.workspace.during_a_call(), casting or nullcontext():
            yield

    def describe(self, images: Tensor) -> dict[str, Tensor]:
        """What is compared."""
        return self.taps(self.normalised(images))

    def kept(self, values: dict[str, Tensor], images: int, size: tuple[int, ...] | None) -> Target:
        """Copies, so that the engine has its buffers back."""
        return Target(self._identity, {name: each.detach().clone() for name, each in values.items()}, images, size)

    def target(self, images: Tensor) -> Target:
        """Give this in place of the same targets again and again, and their features are computed only once."""
        self.check(images)
        with torch.no_grad(), self.working_on(images):
            return self.kept(self.describe(images), len(images), tuple(images.shape[2:]))

    def both(self, images: Tensor, targets: Tensor | Target, same_size: bool = True) -> list[dict[str, Tensor]]:
        """The description of each."""
        self.check(images, *([] if isinstance(targets, Target) else [targets]))
        if isinstance(targets, Tensor):
            _check_alike(images, len(targets), tuple(targets.shape[2:]) if same_size else None)
            theirs = self.describe(targets)  # first, as it seldom keeps maps for a backward pass
        elif targets.maker != self._identity:
            raise PlainnetError(f"This target was made by another {targets.maker[0]}. Use this one's target().")
        else:
            _check_alike(images, targets.images, targets.size)
            theirs = {name: values.to(images.device) for name, values in targets.values.items()}
        return [self.describe(images), theirs]

    def check(self, *batches: Tensor) -> None:
        owner = type(self).__name__
        for batch in batches:
            if not isinstance(batch, Tensor) or batch.ndim != 4 or batch.shape[1] not in (1, 3) or not len(batch):
                shape = tuple(batch.shape) if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
                raise PlainnetError(f"{owner} takes tensors shaped (N, 3 or 1, height, width), not {shape}.")
            if min(batch.shape[2:]) < self.minimum_size:
                raise PlainnetError(f"These layers need images of at least {self.minimum_size} pixels a side.")
            if batch.device != self.mean.device:
                raise PlainnetError(
                    f"{owner} is on {self.mean.device}, and the images on {batch.device}. Use .to(device)."
                )
        black, white = self.value_range
        ends = [end.float() for batch in batches for end in batch.detach().aminmax()]
        spans = torch.stack(ends).view(-1, 2).tolist()  # read at once, as each reading makes a card wait
        overshoots = [max(black - least, most - white) / (white - black) for least, most in spans]
        fixed = [each for each, batch in zip(overshoots, batches, strict=True) if not batch.requires_grad]
        # A generator's output may stray, but then the other image does not.
        is_astray = min(overshoots) > _SLIGHT_OVERSHOOT and (len(batches) > 1 or not torch.is_grad_enabled() or fixed)
        if max(fixed, default=0) > _WILD_OVERSHOOT or is_astray:
            found = " and ".join(f"{least:.3g}..{most:.3g}" for least, most in spans)
            raise PlainnetError(
                f"{owner} takes images in {black:g}..{white:g} and normalises them itself, but these span {found}."
            )


def _check_alike(images: Tensor, count: int, size: tuple[int, ...] | None) -> None:
    if (count != len(images) and 1 not in (count, len(images))) or size not in (None, images.shape[2:]):
        theirs = f"{count} of {size or 'any size'}"
        raise PlainnetError(
            f"The two batches must be alike, but are {len(images)} of {tuple(images.shape[2:])} and {theirs}."
        )


def imagenet_backbone(given: AnyModel | None, name: str, deepest: str, owner: str) -> Model:
    model = load_public(name) if given is None else as_model(given, quiet=True)
    if up_to(model.net.describe(), deepest) != up_to(unroll(find_architecture(name), 1), deepest):
        raise PlainnetError(f"The backbone of {owner} must have the convolutions of {name}.")
    if max(model.preprocessing.std) < 0.01:
        raise PlainnetError(f"{owner} was fitted to torchvision's {name}, and this backbone is Caffe's or Keras's.")
    return model


def authors_weights(
    given: str | os.PathLike[str] | None, source: Download, file: str, shapes: dict[str, tuple[int, ...]], owner: str
) -> list[Tensor]:
    """The tensors of these names and shapes, flattened, from the user's copy of the `file` or else the authors'."""
    if given is None:
        from plainnet.data.download import fetch

        name = f"{owner.partition('(')[0].lower()}-{file}"
        path = fetch(source.url + file, source.files[file], cache_folder() / "weights" / name)
    elif not Path(path := user_path(given)).is_file():
        raise PlainnetError(f"There is no file of {owner} weights at '{path}'.")
    tensors = read_pytorch_file(path).tensors
    if any(name not in tensors or tensors[name].shape != shape for name, shape in shapes.items()):
        raise PlainnetError(f"{path} lacks the linear layers of {owner}. Give the authors' {file}.")
    weights = [tensors[name].flatten().float() for name in shapes]
    if not all(each.isfinite().all() for each in weights):
        raise PlainnetError(f"{path} is damaged: its weights are NaN or infinite.")
    return weights

"""Whether an image is like those that a model trained on: how far its features lie from the plane that holds theirs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from plainnet.data.splits import pack, unpack
from plainnet.errors import PlainnetError

_DIRECTIONS = 16
_MOST_IMAGES = 1000
_FEWEST_GROUPS = 10
_USUAL_SHARE = 0.98
_MARGIN = 1.05


@dataclass(frozen=True)
class Familiarity:
    plane: str
    """Packed float32: the training images' mean features, and then the directions in which they vary most."""
    features: int
    limit: float

    def __post_init__(self) -> None:
        if not len(self._plane):
            raise ValueError("the plane is empty")

    @cached_property
    def _plane(self) -> Tensor:
        return torch.tensor(unpack(self.plane, "<f4").reshape(-1, self.features))

    @classmethod
    def of(cls, features: Tensor, units: np.ndarray) -> Self | None:
        """The limit is just beyond nearly all of these images, each measured from a plane made without its group."""
        rows = np.argsort(units, kind="stable")[:: -(-len(units) // _MOST_IMAGES)]
        sample = features[rows].cpu()
        groups = np.unique(units[rows], return_inverse=True)[1]
        if groups.max() + 1 < _FEWEST_GROUPS:
            return None
        centre = sample.mean(0)
        basis, small = torch.linalg.qr((sample - centre).T)  # the same distances, in no more dimensions than images
        parts = torch.from_numpy(groups % 5)
        held = [_distances(small.T[parts == part], _fit(small.T[parts != part])) for part in range(5)]
        plane = torch.cat([centre[None], _fit(small.T)[1:] @ basis.T])
        limit = _MARGIN * float(torch.cat(held).quantile(_USUAL_SHARE))
        return cls(pack(plane.numpy(), "<f4"), features.shape[1], limit)

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        if features.shape[1] != self.features:
            raise PlainnetError("The model's record of its training images is damaged. Use another copy.")
        return _distances(features.float().cpu(), self._plane) > self.limit


def _fit(features: Tensor) -> Tensor:
    centred = features - features.mean(0)
    directions = torch.linalg.eigh(centred.T @ centred)[1][:, -min(_DIRECTIONS, len(features) // 2) :]
    return torch.cat([features.mean(0, keepdim=True), directions.T])


def _distances(features: Tensor, plane: Tensor) -> Tensor:
    centred = features - plane[0]
    return (centred - centred @ plane[1:].T @ plane[1:]).norm(dim=1)

"""How far two maps are apart once each pixel's channels are scaled to a length of one."""

import torch
from torch import Tensor

EPSILON = 1e-10


def unit_distance(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    """For each image of (images, channels, height, width), the mean over pixels of the weighted squared differences."""
    gap = _unit(a) - _unit(b)
    return (gap.square().mean((2, 3)) * weights).sum(1)


def _unit(maps: Tensor) -> Tensor:
    maps = maps.to(torch.promote_types(maps.dtype, torch.float32))
    return maps / (torch.linalg.vector_norm(maps, dim=1, keepdim=True) + EPSILON)

"""How far two maps are apart once each pixel's channels are scaled to a length of one."""

import torch
from torch import Tensor

from plainnet.engine import cuda
from plainnet.engine.patterns import is_plain, pytorch_is_watching

EPSILON = 1e-10
_MOST_CHANNELS = 4096  # a pixel must fit in a program's registers


def unit_distance(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    """For each image of (images, channels, height, width), the mean over pixels of the weighted squared differences."""
    a, b = torch.broadcast_tensors(a, b)
    floats = (torch.float32, torch.bfloat16, torch.float16)
    suits_kernel = (
        cuda.is_on_card(a)
        and all(is_plain(maps, a.device, floats) for maps in (a, b))
        and is_plain(weights, a.device)
        and a.shape[1] <= _MOST_CHANNELS
        and not pytorch_is_watching()
    )
    if suits_kernel and cuda.has_kernels(a.device):
        from plainnet.engine.cuda.distance import run_distance

        return run_distance(a, b, weights)
    return distance_in_pytorch(a, b, weights)


def distance_in_pytorch(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    gap = _unit(a) - _unit(b)
    return (gap.square().mean((2, 3)) * weights).sum(1)


def _unit(maps: Tensor) -> Tensor:
    maps = maps.to(torch.promote_types(maps.dtype, torch.float32))
    return maps / (torch.linalg.vector_norm(maps, dim=1, keepdim=True) + EPSILON)

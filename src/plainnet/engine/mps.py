"""Steer PyTorch's layers round their known faults on Apple's GPUs. The numbers are PyTorch's own bug reports."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

DEVICE_TYPE = "mps"
# Before PyTorch 2.14 their backward passes crash or go wrong on channels-last input (175189, 175190).
_CHANNELS_FIRST_ONLY = (torch.conv2d, F.batch_norm, F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d)


class Workarounds(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _CHANNELS_FIRST_ONLY or not args or args[0].device.type != DEVICE_TYPE:
            return func(*args, **kwargs)
        call = _adaptive_avg_pool2d if func is F.adaptive_avg_pool2d else func
        return call(args[0].contiguous(), *args[1:], **kwargs)


def _adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Tensor:
    """MPS takes only sizes that divide the input's. Others become a matrix product along each axis."""
    wanted = (output_size, output_size) if isinstance(output_size, int) else output_size
    sides = [(side, count or side) for side, count in zip(x.shape[-2:], wanted, strict=True)]
    if all(side % count == 0 for side, count in sides):
        return F.adaptive_avg_pool2d(x, output_size)
    down, across = (_averaging(side, count).to(x) for side, count in sides)
    return down @ x @ across.T


def _averaging(side: int, count: int) -> Tensor:
    """(count, side). A window takes in every cell that its share of the axis touches."""
    windows = torch.arange(count, device="cpu")[:, None]
    cells = torch.arange(side, device="cpu")
    inside = ((cells + 1) * count > windows * side) & (cells * count < (windows + 1) * side)
    return inside / inside.sum(1, keepdim=True)

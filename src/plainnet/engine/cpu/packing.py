"""Between PyTorch's (images, channels, height, width) and the kernels' (images, height, width, padded channels)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.jit import kernel
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.microkernels import transpose
from plainnet.engine.cpu.pointwise import padded
from plainnet.engine.cpu.simd import Floats
from plainnet.engine.cpu.target import LANES
from plainnet.engine.patterns import is_plain
from plainnet.engine.strides import Layout

_STRIP = 256  # pixels that one task transposes


class TransposeJob(NamedTuple):
    planes: Floats
    """(images, channels, pixels), at least LANES of each."""
    maps: Floats
    """(images, pixels, channels), the channels being whole vectors."""
    channels: int
    pixels: int
    to_planes: int


@kernel(TransposeJob)
def transpose_strip(jobs: Any, task: int, scratch: Floats) -> None:
    planes, maps, channels, pixels, to_planes = jobs[0]
    strips = max(1, pixels // _STRIP)
    image, strip = divmod(task, strips)
    end = pixels if strip == strips - 1 else (strip + 1) * _STRIP
    for channel in range(0, channels, LANES):
        for start in range(strip * _STRIP, end, LANES):
            first = min(start, end - LANES)  # the last square overlaps the one before
            in_planes = planes + ((image * channels + channel) * pixels + first)
            in_maps = maps + ((image * pixels + first) * channels + channel)
            if to_planes:
                transpose(in_maps, channels, in_planes, pixels)
            else:
                transpose(in_planes, pixels, in_maps, channels)


def _copy(x: Tensor, maps: Tensor, to_maps: bool, workspace: Workspace) -> None:
    images, channels, height, width = x.shape
    if x.is_contiguous() and channels % LANES == 0 and height * width >= LANES:
        job = TransposeJob(x, maps, channels, height * width, not to_maps)
        threads.run(transpose_strip, job, images * max(1, height * width // _STRIP), workspace)
    elif to_maps:
        (maps.zero_() if channels % LANES else maps)[..., :channels] = x.permute(0, 2, 3, 1)
    else:
        x.copy_(as_planes(maps, channels))


def as_planes(maps: Tensor, channels: int) -> Tensor:
    """A view in PyTorch's order."""
    return maps[..., :channels].permute(0, 3, 1, 2)


def as_maps(x: Tensor) -> Tensor:
    """The kernels' order in differentiable PyTorch operations."""
    return F.pad(x.permute(0, 2, 3, 1), (0, -x.shape[1] % LANES))


class Pack(torch.autograd.Function):
    """Copy `x` into the kernels' layout. Its gradient comes back in `layout`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, workspace: Workspace) -> Tensor:
        ctx.layout, ctx.workspace = layout, workspace
        images, channels, height, width = x.shape
        maps = workspace.empty(images, height, width, padded(channels))
        _copy(x, maps, True, workspace)
        return maps

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not is_plain(gradient):
            return as_planes(gradient, ctx.layout.shape[1]), None, None
        return Unpack.apply(gradient, ctx.layout, ctx.workspace), None, None


class Unpack(torch.autograd.Function):
    """Copy `maps` into an ordinary tensor with `layout`."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, layout: Layout, workspace: Workspace) -> Tensor:
        ctx.layout, ctx.workspace = layout, workspace
        x = maps.new_empty_strided(*layout)
        _copy(x, maps.contiguous(), False, workspace)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not is_plain(gradient):
            return as_maps(gradient), None, None
        return Pack.apply(gradient, ctx.layout, ctx.workspace), None, None

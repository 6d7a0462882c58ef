"""Between PyTorch's (images, channels, height, width) and the kernels' (images, height, width, padded channels)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.engine.cpu import pointwise, threads
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.planning import ceil_divide
from plainnet.engine.cpu.pointwise import padded
from plainnet.engine.patterns import is_plain
from plainnet.engine.steps import Block
from plainnet.engine.strides import Layout, contiguous
from plainnet.kernels.packing import BAND, ROWS_PER_TASK, STRIP, FoldJob, TransposeJob, fold_rows, transpose_strip
from plainnet.kernels.target import LANES


def _fold(x: Tensor, stride: int, padding: int, target: Tensor, workspace: Workspace) -> Tensor:
    job = FoldJob(x, tuple(x.shape), x.stride(), stride, padding, pointwise.maps(target))  # type: ignore[arg-type]
    threads.run(fold_rows, job, len(x) * ceil_divide(target.shape[1], ROWS_PER_TASK), workspace)
    return target


class Fold(torch.autograd.Function):
    """Pack `x` for the `folded` form of a strided block."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Block, workspace: Workspace) -> Tensor:
        ctx.shape = x.shape
        ctx.block = block
        images, _, height, width = block.convolved_shape(x.shape)
        target = workspace.empty(images, height + 2, width + 2, padded(x.shape[1] * block.stride**2))
        return _fold(x, block.stride, block.padding, target, workspace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (_, channels, height, width) = ctx.shape
        stride = ctx.block.stride
        padding = ctx.block.padding
        whole = F.pixel_shuffle(as_planes(gradient, channels * stride**2), stride)
        margins = (-padding, width + padding - whole.shape[3], -padding, height + padding - whole.shape[2])
        return F.pad(whole, margins).contiguous(), None, None


def _copy(x: Tensor, maps: Tensor, to_maps: bool, workspace: Workspace) -> None:
    images, channels, height, width = x.shape
    if x.is_contiguous() and channels % LANES == 0 and height * width >= LANES:
        job = TransposeJob(x, maps, channels, height * width, not to_maps)
        tasks = images * max(1, height * width // STRIP) * ceil_divide(channels, BAND)
        threads.run(transpose_strip, job, tasks, workspace)
    elif to_maps and channels < LANES:
        _fold(x, 1, 0, maps, workspace)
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


def pack(x: Tensor, channels_last: bool, workspace: Workspace) -> Tensor:
    """`x` in the kernels' layout. `channels_last` says in which order PyTorch would give its gradient."""
    layout = contiguous(x.shape, channels_last)
    if channels_last and x.stride() == layout.strides and x.shape[1] % LANES == 0:  # it is in that layout already
        return x.permute(0, 2, 3, 1)
    return Pack.apply(x, layout, workspace)


class Pack(torch.autograd.Function):
    """Copy `x` into the kernels' layout. Its gradient comes back in `layout`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, workspace: Workspace) -> Tensor:
        ctx.layout = layout
        ctx.workspace = workspace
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
        ctx.layout = layout
        ctx.workspace = workspace
        x = maps.new_empty_strided(*layout)
        _copy(x, maps.contiguous(), False, workspace)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not is_plain(gradient):
            return as_maps(gradient), None, None
        return Pack.apply(gradient, ctx.layout, ctx.workspace), None, None

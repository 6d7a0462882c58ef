"""Between PyTorch's (images, channels, height, width) and the kernels' (images, height, width, padded channels)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.engine.cpu import pointwise, threads
from plainnet.engine.cpu.jit import kernel
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.microkernels import transpose
from plainnet.engine.cpu.planning import ceil_divide
from plainnet.engine.cpu.pointwise import padded
from plainnet.engine.cpu.pointwise_kernels import Maps, clear, pixel
from plainnet.engine.cpu.simd import Floats
from plainnet.engine.cpu.target import LANES
from plainnet.engine.patterns import is_plain
from plainnet.engine.steps import Block
from plainnet.engine.strides import Layout, contiguous

_STRIP = 1024  # pixels that one task transposes
_BAND = 32  # and channels
_ROWS_PER_TASK = 16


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
    line, band = divmod(task, -(-channels // _BAND))
    image, strip = divmod(line, strips)
    end = pixels if strip == strips - 1 else (strip + 1) * _STRIP
    for channel in range(band * _BAND, min((band + 1) * _BAND, channels), LANES):
        for start in range(strip * _STRIP, end, LANES):
            first = min(start, end - LANES)  # the last square overlaps the one before
            in_planes = planes + ((image * channels + channel) * pixels + first)
            in_maps = maps + ((image * pixels + first) * channels + channel)
            if to_planes:
                transpose(in_maps, channels, in_planes, pixels)
            else:
                transpose(in_planes, pixels, in_maps, channels)


class FoldJob(NamedTuple):
    """Each `stride` x `stride` square of the padded input becomes one pixel, with channels (channel, row, column)."""

    x: Floats
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    stride: int
    padding: int
    maps: Maps


@kernel(FoldJob)
def fold_rows(jobs: Any, task: int, scratch: Floats) -> None:
    x, (_, channels, height, width), (per_image, per_channel, per_row, per_column), stride, padding, folded = jobs[0]
    image, strip = divmod(task, -(-folded.height // _ROWS_PER_TASK))
    for row in range(strip * _ROWS_PER_TASK, min((strip + 1) * _ROWS_PER_TASK, folded.height)):
        line = pixel(folded, image, row, 0)
        clear(line, folded.width * folded.channels)
        for channel in range(channels):
            for down in range(max(0, padding - row * stride), min(stride, height + padding - row * stride)):
                source = x + (image * per_image + channel * per_channel + (row * stride + down - padding) * per_row)
                for across in range(stride):
                    target = line + ((channel * stride + down) * stride + across)
                    shift = across - padding
                    for column in range(-(shift // stride), min(folded.width, -((shift - width) // stride))):
                        target[column * folded.channels] = source[(column * stride + shift) * per_column]


def _fold(x: Tensor, stride: int, padding: int, target: Tensor, workspace: Workspace) -> Tensor:
    job = FoldJob(x, tuple(x.shape), x.stride(), stride, padding, pointwise.maps(target))  # type: ignore[arg-type]
    threads.run(fold_rows, job, len(x) * ceil_divide(target.shape[1], _ROWS_PER_TASK), workspace)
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
        tasks = images * max(1, height * width // _STRIP) * ceil_divide(channels, _BAND)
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

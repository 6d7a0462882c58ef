"""How a kernel's programs share out maps that are channels last: each takes tiles of pixels by channels."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

PIXELS = tl.constexpr(32)
CHANNELS = tl.constexpr(64)
MOST_SUMMING = tl.constexpr(1024)
"""The most programs in a kernel that sums over pixels. Each leaves a part, and the parts are added in a fixed order."""


def channels_last(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.to(dtype or x.dtype, memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)


def new_maps(like: Tensor, height: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((len(like), height, width, like.shape[1]), dtype=dtype).permute(0, 3, 1, 2)


def count_programs(pixels: int, channels: int, summing: bool = False) -> tuple[int, int]:
    """How many there are in all, and how many share each block of channels."""
    blocks = math.ceil(channels / CHANNELS.value)
    sharing = math.ceil(pixels / PIXELS.value)
    if summing:
        sharing = min(sharing, math.ceil(MOST_SUMMING.value / blocks))
    return blocks * sharing, sharing


@triton.jit
def own_share(channels):
    """This program's channels, its place among the programs that have those, and their number."""
    blocks = tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    return channel[None, :], tl.program_id(0) // blocks, tl.num_programs(0) // blocks


@triton.jit
def own_pixels(tile):
    return (tile * PIXELS + tl.arange(0, PIXELS))[:, None]


@triton.jit
def at(maps, pixel, channel, channels):
    return maps + pixel.to(tl.int64) * channels + channel


@triton.jit
def read(maps, pixel, channel, channels, is_there, otherwise=0.0):
    is_there = is_there & (channel < channels)
    return tl.load(at(maps, pixel, channel, channels), is_there, otherwise).to(tl.float32)


@triton.jit
def write(maps, pixel, channel, channels, is_there, values):
    tl.store(at(maps, pixel, channel, channels), values.to(maps.dtype.element_ty), is_there & (channel < channels))


@triton.jit
def beats(value, best):
    """As in PyTorch's pools, the first of equals wins, and so does a NaN."""
    return (value > best) | (value != value)


@triton.jit
def _store_one(target):
    tl.store(target, 1.0)


def try_kernel(device: torch.device) -> None:
    target = torch.empty(1, dtype=torch.float32, device=device)
    with torch.cuda.device_of(target):
        _store_one[(1,)](target)

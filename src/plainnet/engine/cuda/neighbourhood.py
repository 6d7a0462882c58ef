"""Local response normalisation and max pooling on a card, each with its gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from plainnet.engine.cuda.launch import (
    CHANNELS,
    PIXELS,
    beats,
    channels_last,
    count_programs,
    new_maps,
    own_pixels,
    own_share,
    read,
    write,
)
from plainnet.engine.gradients import gradients_by_pytorch, needs_pytorch
from plainnet.engine.steps import MaxPool, ResponseNorm


@triton.jit
def _neighbour(maps, pixel, channel, channels, pixels, distance):
    return read(maps, pixel, channel + distance, channels, (pixel < pixels) & (channel + distance >= 0))


@triton.jit(do_not_specialize=["pixels"])
def _normalise(x, y, dy, k, weight, pixels, channels, REACH: tl.constexpr):
    """y = x d^-0.75, where d = k + weight * (the sum of x^2 within REACH channels). With `dy`, y is x's gradient."""
    channel, place, _ = own_share(channels)
    pixel = own_pixels(place)
    SPREAD: tl.constexpr = 0 if dy is None else REACH
    result = tl.zeros((PIXELS, CHANNELS), tl.float32)
    own = _neighbour(x, pixel, channel, channels, pixels, 0)
    for centre in tl.static_range(-SPREAD, SPREAD + 1):
        squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for distance in tl.static_range(centre - REACH, centre + REACH + 1):
            value = _neighbour(x, pixel, channel, channels, pixels, distance)
            squares += value * value
        inverse_root = tl.rsqrt(k + weight * squares)
        factor = inverse_root * tl.sqrt(inverse_root)
        if dy is None:
            result = own * factor
        else:
            through = _neighbour(dy, pixel, channel, channels, pixels, centre) * factor
            value = _neighbour(x, pixel, channel, channels, pixels, centre)
            result -= 1.5 * weight * own * value * through * inverse_root * inverse_root
            if centre == 0:
                result += through
    write(y, pixel, channel, channels, pixel < pixels, result)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: ResponseNorm) -> Tensor:
        ctx.step = step
        ctx.save_for_backward(x)
        return _launch_normalise(x, None, step)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        if needs_pytorch(dy):
            return *gradients_by_pytorch(ctx, lambda x: ctx.step.in_pytorch(x.float()).to(x.dtype), [x], dy), None
        return _launch_normalise(x, channels_last(dy), ctx.step), None


def _launch_normalise(x: Tensor, dy: Tensor | None, step: ResponseNorm) -> Tensor:
    channels = x.shape[1]
    pixels = x.numel() // channels
    y = new_maps(x, *x.shape[2:])
    grid = (count_programs(pixels, channels)[0],)
    _normalise[grid](x, y, dy, float(step.k), step.alpha / step.size, pixels, channels, step.size // 2, num_warps=8)
    return y


_pool_kernel = triton.jit(do_not_specialize=["pixels", "height", "width", "down", "across"])


@_pool_kernel
def _pool(
    x, y, winners, pixels, height, width, down, across, channels,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
):  # fmt: skip
    """x is height x width, and y is down x across. `winners` gets the place in its window of each value of y."""
    channel, place, _ = own_share(channels)
    pixel = own_pixels(place)
    image = pixel // across // down
    top = pixel // across % down * STRIDE - PADDING
    left = pixel % across * STRIDE - PADDING
    best = tl.full((PIXELS, CHANNELS), float("-inf"), tl.float32)
    winner = tl.zeros((PIXELS, CHANNELS), tl.int32) + tl.maximum(-top, 0) * SIDE + tl.maximum(-left, 0)
    for tap in range(SIDE * SIDE):
        row = top + tap // SIDE
        column = left + tap % SIDE
        is_inside = (pixel < pixels) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        value = read(x, (image * height + row) * width + column, channel, channels, is_inside, float("-inf"))
        wins = beats(value, best)
        best = tl.where(wins, value, best)
        winner = tl.where(wins, tap, winner)
    write(y, pixel, channel, channels, pixel < pixels, best)
    write(winners, pixel, channel, channels, pixel < pixels, winner)


@_pool_kernel
def _pool_backward(
    dx, dy, winners, pixels, height, width, down, across, channels,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
):  # fmt: skip
    """Each pixel of x gathers from the windows that hold it, so no two programs write to one place."""
    channel, place, _ = own_share(channels)
    pixel = own_pixels(place)
    image = pixel // width // height
    row = pixel // width % height + PADDING
    column = pixel % width + PADDING
    OVERLAP: tl.constexpr = (SIDE + STRIDE - 1) // STRIDE
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for earlier in range(OVERLAP * OVERLAP):
        i = row // STRIDE - earlier // OVERLAP
        j = column // STRIDE - earlier % OVERLAP
        below = row - i * STRIDE
        beside = column - j * STRIDE
        holds = (pixel < pixels) & (i >= 0) & (i < down) & (j >= 0) & (j < across) & (below < SIDE) & (beside < SIDE)
        window = (image * down + i) * across + j
        has_won = read(winners, window, channel, channels, holds, 0) == below * SIDE + beside
        total += tl.where(has_won, read(dy, window, channel, channels, holds), 0.0)
    write(dx, pixel, channel, channels, pixel < pixels, total)


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: MaxPool) -> Tensor:
        down, across = step.output_shape(x.shape)[2:]
        y = new_maps(x, down, across)
        winners = new_maps(x, down, across, torch.uint8 if step.side <= 16 else torch.int32)
        _launch_pool(_pool, x, y, winners, y, step)
        ctx.step = step
        ctx.save_for_backward(x, winners)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, winners = ctx.saved_tensors
        if needs_pytorch(dy):
            return *gradients_by_pytorch(ctx, ctx.step.in_pytorch, [x], dy), None
        dx = new_maps(x, *x.shape[2:])
        _launch_pool(_pool_backward, dx, channels_last(dy), winners, dx, ctx.step)
        return dx, None


def _launch_pool(kernel: Any, x: Tensor, y: Tensor, winners: Tensor, written: Tensor, step: MaxPool) -> None:
    channels = x.shape[1]
    pixels = written.numel() // channels
    sizes = pixels, *x.shape[2:], *y.shape[2:], channels
    kernel[(count_programs(pixels, channels)[0],)](x, y, winners, *sizes, step.side, step.stride, step.padding)

"""`engine.distance` on a card: one pass over both maps forward, and one for each gradient."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from plainnet.engine.cuda.launch import channels_last, new_maps, read, write
from plainnet.engine.distance import EPSILON, distance_in_pytorch
from plainnet.engine.gradients import gradients_by_pytorch, needs_pytorch

_VALUES_IN_A_TILE = 2048


@triton.jit(do_not_specialize=["pixels", "area"])
def _distance(a, b, weights, out, dy, epsilon, pixels, area, channels, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """Each pixel's distance. With `dy`, the gradient of each image's mean distance, `out` is the gradient of `a`."""
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    ours = read(a, pixel, channel, channels, pixel < pixels)
    theirs = read(b, pixel, channel, channels, pixel < pixels)
    length = tl.sqrt_rn(tl.sum(ours * ours, 1, keep_dims=True))
    shrink = 1 / (length + epsilon)
    unit = ours * shrink
    gap = unit - theirs * (1 / (tl.sqrt_rn(tl.sum(theirs * theirs, 1, keep_dims=True)) + epsilon))
    weighted = gap * tl.load(weights + channel, channel < channels, 0.0)
    if dy is None:
        tl.store(out + pixel, tl.sum(weighted * gap, 1, keep_dims=True), pixel < pixels)
    else:
        along = tl.where(length == 0, 0.0, tl.sum(weighted * unit, 1, keep_dims=True) / length)
        factor = 2 * shrink * tl.load(dy + pixel // area, pixel < pixels, 0.0) / area
        write(out, pixel, channel, channels, pixel < pixels, (weighted - ours * along) * factor)


def _launch(a: Tensor, b: Tensor, weights: Tensor, out: Tensor, dy: Tensor | None) -> Tensor:
    images, channels, height, width = a.shape
    pixels = images * height * width
    across = triton.next_power_of_2(channels)
    down = max(1, _VALUES_IN_A_TILE // across)
    sizes = pixels, height * width, channels, down, across
    # A fused multiply-add would leave equal maps a rounding apart.
    _distance[(math.ceil(pixels / down),)](a, b, weights, out, dy, EPSILON, *sizes, enable_fp_fusion=False)
    return out


def run_distance(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    with torch.cuda.device_of(a):
        return _Distance.apply(channels_last(a), channels_last(b), weights.contiguous())


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, weights)
        return _launch(a, b, weights, weights.new_empty(len(a), a.shape[2] * a.shape[3]), None).mean(1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b, weights = ctx.saved_tensors
        if needs_pytorch(dy) or ctx.needs_input_grad[2]:
            return tuple(gradients_by_pytorch(ctx, distance_in_pytorch, ctx.saved_tensors, dy))
        gradients = (
            _launch(own, other, weights, new_maps(own, *own.shape[2:]), dy.contiguous()) if needed else None
            for own, other, needed in zip((a, b), (b, a), ctx.needs_input_grad, strict=False)
        )
        return *gradients, None

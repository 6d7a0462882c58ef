"""A fused block on a card, as one differentiable operation. Its backward pass keeps only x and z."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.engine.cuda import block_kernels as kernels
from plainnet.engine.cuda.launch import channels_last, count_programs, new_maps
from plainnet.engine.gradients import gradients_by_pytorch, needs_pytorch
from plainnet.engine.steps import Block, uses_batch_statistics

_BYTES_IN_A_VECTOR = 16


def run_block(x: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    if block.stride > 1:
        x = _fold(x.to(dtype), block)
        block = block.folded()
    x = channels_last(x, dtype)
    if spare := -x.shape[1] % (_BYTES_IN_A_VECTOR // dtype.itemsize):  # tensor cores read whole vectors of channels
        x = F.pad(x.permute(0, 2, 3, 1), (0, spare)).permute(0, 3, 1, 2)
        block = replace(block, weight=F.pad(block.weight, (0, 0, 0, 0, 0, spare)))
    if block.norm is None and block.relu is None and not block.pool:
        return block.in_pytorch(x, *block.parameters())
    return _FusedBlock.apply(x, *block.parameters(), block)


def _fold(x: Tensor, block: Block) -> Tensor:
    """Each stride x stride square of pixels becomes channels."""
    images, _, height, width = block.convolved_shape(x.shape)
    below = (height + 2) * block.stride - x.shape[2] - block.padding
    beyond = (width + 2) * block.stride - x.shape[3] - block.padding
    padded = F.pad(x, (block.padding, beyond, block.padding, below))
    squares = padded.unflatten(3, (-1, block.stride)).unflatten(2, (-1, block.stride))
    return squares.permute(0, 2, 4, 1, 3, 5).reshape(images, height + 2, width + 2, -1).permute(0, 3, 1, 2)


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _batch_statistics(z: Tensor, bias: Tensor | None, gain: Tensor | None, norm: nn.BatchNorm2d) -> Tensor:
    """The rows centre, scale and inverse deviation. Moves the running statistics as `nn.BatchNorm2d` does."""
    channels = z.shape[1]
    pixels = z.numel() // channels
    programs, sharing = count_programs(pixels, channels, summing=True)
    parts = z.new_empty((3, channels, sharing), dtype=torch.float32)
    kernels.measure_parts[(programs,)](z, parts, pixels, channels)

    rate = norm.momentum
    running: tuple[Tensor | None, ...] = (None, None)
    if norm.training and norm.track_running_stats:
        running = (norm.running_mean, norm.running_var)
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
            rate = 1 / int(norm.num_batches_tracked) if rate is None else rate
    table = parts.new_empty(3, channels)
    kernels.join_statistics[(channels,)](parts, table, bias, gain, *running, float(rate or 0), norm.eps, sharing)
    return table


def _stored_statistics(bias: Tensor | None, gain: Tensor | None, norm: Any) -> Tensor:
    inverse_deviation = (norm.running_var + norm.eps).rsqrt()
    centre = norm.running_mean if bias is None else norm.running_mean - bias
    return torch.stack([centre, inverse_deviation if gain is None else inverse_deviation * gain, inverse_deviation])


def _geometry(z: Tensor, block: Block) -> tuple[float, int, int, int, int, int]:
    """The last arguments of the epilogue's kernels."""
    images, channels, height, width = z.shape
    side = 1 + block.pool
    windows = images * math.ceil(height / side) * math.ceil(width / side)
    return -math.inf if block.relu is None else 0.0, windows, height, width, channels, side


class _FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, block = arguments
        x, weight = inputs[:2]
        bias, gain, shift = map(_dense, inputs[2:])
        filters = channels_last(weight, x.dtype)
        z = channels_last(torch.conv2d(x, filters, None, 1, block.padding, 1, block.groups))
        ctx.block = block
        ctx.from_batch = uses_batch_statistics(block.norm)
        if block.norm is None:
            ctx.table = None
            vectors = (None, None, bias)
        else:
            if ctx.from_batch:
                ctx.table = _batch_statistics(z, bias, gain, block.norm)
            else:
                ctx.table = _stored_statistics(bias, gain, block.norm)
            vectors = (ctx.table[0], ctx.table[1], shift)

        _, windows, height, width, channels, side = geometry = _geometry(z, block)
        is_own_mask = block.norm is None and not block.pool  # ReLU's output shows its choices, and can stand for z
        y = z if is_own_mask else new_maps(z, height // side, width // side)
        kernels.epilogue[(count_programs(windows, channels)[0],)](z, y, *vectors, *geometry)
        ctx.vectors = (None, None, None) if is_own_mask else vectors
        ctx.save_for_backward(z, filters, *inputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        z, filters, *inputs = ctx.saved_tensors
        if needs_pytorch(dy):
            return *_gradients_by_pytorch(ctx, inputs, dy), None
        needs_x, needs_weight, *needs_vectors = ctx.needs_input_grad[:5]
        dz = new_maps(z, *z.shape[2:]) if needs_x or needs_weight else None
        vectors = _through_epilogue(ctx, z, channels_last(dy), dz, any(needs_vectors))
        dx = dw = None
        if dz is not None:
            settings = [1, 1], [ctx.block.padding] * 2, [1, 1], False, [0, 0], ctx.block.groups
            wanted = [needs_x, needs_weight, False]
            dx, dw, _ = torch.ops.aten.convolution_backward(dz, inputs[0], filters, None, *settings, wanted)
        dw = torch.empty_like(inputs[1]).copy_(dw) if dw is not None and needs_weight else None
        pairs = zip(vectors, needs_vectors, strict=True)
        return dx, dw, *(vector if needed else None for vector, needed in pairs), None


def _through_epilogue(ctx: Any, z: Tensor, dy: Tensor, dz: Tensor | None, needs_vectors: bool) -> tuple[Any, ...]:
    """Fill `dz`, if there is one. Returns the gradients of the bias, the gain and the shift."""
    _, windows, _, _, channels, _ = geometry = _geometry(z, ctx.block)

    def launch(dz: Tensor | None, summing: bool, slope: Tensor | None = None, offset: Tensor | None = None) -> Any:
        programs, sharing = count_programs(windows, channels, summing)
        parts = z.new_empty((2, channels, sharing), dtype=torch.float32) if summing else None
        kernels.epilogue_backward[(programs,)](z, dy, dz, parts, *ctx.vectors, slope, offset, *geometry)
        return parts

    if ctx.from_batch:
        parts = launch(None, summing=True)
        results = parts.new_empty(5, channels)
        kernels.join_gradients[(channels,)](parts, ctx.table, results, z.numel() // channels, parts.shape[2])
        *gradients, slope, offset = results
        if dz is not None:
            launch(dz, False, slope, offset)
        return tuple(gradients)
    parts = launch(dz, needs_vectors)
    if not needs_vectors:
        return None, None, None
    if ctx.table is None:
        return parts[0].sum(1), None, None
    total, centred_total = parts.sum(2)
    return total * ctx.table[1], centred_total * ctx.table[2], total


def _gradients_by_pytorch(ctx: Any, inputs: list[Any], dy: Tensor) -> list[Tensor | None]:
    stored = None
    if ctx.table is not None and not ctx.from_batch:
        centre, _, inverse_deviation = ctx.table
        stored = centre if inputs[2] is None else centre + inputs[2].detach(), inverse_deviation
    return gradients_by_pytorch(ctx, lambda *aliases: ctx.block.in_pytorch(*aliases, stored), inputs, dy)

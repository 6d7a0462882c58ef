"""A fused block as one differentiable operation: z = conv(x), y = pool(activation((z - centre) * scale + shift))."""

import math
from typing import Any

import torch
from torch import Tensor

from plainnet.engine.cpu import pointwise, threads
from plainnet.engine.cpu.convolution import convolve, convolve_and_measure, gradients
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.cpu.packing import as_maps, as_planes
from plainnet.engine.gradients import gradients_by_pytorch, needs_pytorch
from plainnet.engine.steps import Block, uses_batch_statistics
from plainnet.kernels.constants import LINEAR, TANH
from plainnet.kernels.norm import GradientsJob, NormJob, Vectors, fill_table, join_gradients
from plainnet.kernels.pointwise import Epilogue
from plainnet.kernels.target import LANES
from plainnet.kernels.ties import may_be_quantised


def run_block(x: Tensor, block: Block, resources: Resources) -> Tensor:
    inputs = (x, *block.parameters())
    tracked = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    if tracked or uses_batch_statistics(block.norm):
        return _TrackedBlock.apply(*inputs, block, resources)
    return _finished(x, block, resources)


@threads.queued
def _finished(x: Tensor, block: Block, resources: Resources) -> Tensor:
    """Nothing needs z, so each tile is finished before it leaves the cache."""
    epilogue = _epilogue(block, None, resources.workspace)
    y = convolve(x, block, resources, epilogue, tracked=False)
    resources.workspace.keep((epilogue, [*(resources.prepared or {}).values()]))
    return y


def _epilogue(block: Block, moments: Tensor | None, workspace: Workspace) -> Epilogue:
    """The bias and batch norm as one centre, scale and shift. The batch's `moments` outrank stored statistics."""
    norm = block.norm
    running: tuple[Any, Any] = None, None
    momentum = 0.0
    if norm is not None and (moments is None or (norm.training and norm.track_running_stats)):
        running = norm.running_mean, norm.running_var
        momentum = float(norm.momentum or 0)
        if moments is not None and (seen := norm.num_batches_tracked) is not None:
            seen.add_(1)
            momentum = 1 / int(seen) if norm.momentum is None else momentum
    channels = block.weight.shape[0]
    padded = pointwise.padded(channels)
    table = workspace.empty(4, padded)
    parameters = Vectors(*(vector if vector is None else vector.contiguous() for vector in block.parameters()[1:]))
    blocks = 0 if moments is None else moments.shape[0]
    eps = 0.0 if norm is None else float(norm.eps)
    job = NormJob(channels, padded, parameters, moments, blocks, *running, eps, momentum, table)
    threads.run(fill_table, job, padded // LANES, workspace)
    return Epilogue(table, padded, block.activation, window=2 if block.pool else 1)


class _TrackedBlock(torch.autograd.Function):
    """Keeps x and z. The backward pass finds the activation's slope and the pool's choices again from z."""

    @staticmethod
    @threads.queued
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, block, resources = arguments
        x, weight = inputs[:2]
        workspace = resources.workspace
        ctx.block = block
        ctx.resources = resources
        ctx.from_batch = uses_batch_statistics(block.norm)
        if block.norm is None and not block.pool and block.activation != TANH:
            # ReLU's output shows its choices, and can stand for z.
            y = z = convolve(x, block, resources, _epilogue(block, None, workspace), tracked=True)
            ctx.epilogue = pointwise.unchanged(weight.shape[0])._replace(activation=block.activation)
        else:
            if ctx.from_batch:
                z, moments = convolve_and_measure(x, block, resources)
            else:
                z, moments = convolve(x, block, resources, None, tracked=True), None
            ctx.epilogue = _epilogue(block, moments, workspace)
            quantised = may_be_quantised(resources.precision, min(weight.shape[:2]))
            y = pointwise.epilogue_forward(z, ctx.epilogue, workspace, quantised)
        ctx.save_for_backward(z, *inputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        z, *inputs = ctx.saved_tensors
        if needs_pytorch(dy):
            return *_gradients_by_pytorch(ctx, inputs, dy), None, None
        x, weight = inputs[:2]
        dx, dw, vectors = _gradients(ctx, x, z, dy.contiguous())
        if dw is not None and dw.shape != weight.shape:
            dw = dw[: weight.shape[0], : weight.shape[1]].clone()
        return dx, dw, *vectors, None, None


@threads.queued
def _gradients(ctx: Any, x: Tensor, z: Tensor, dy: Tensor) -> tuple[Tensor | None, Tensor | None, Vectors]:
    block = ctx.block
    epilogue = ctx.epilogue
    workspace = ctx.resources.workspace
    needs_x, needs_weight, *needs_vectors = ctx.needs_input_grad[:5]
    channels = block.weight.shape[0]
    vectors = Vectors(*(z.new_empty(channels) if needed else None for needed in needs_vectors))

    def join(sums: Tensor, line: Tensor | None) -> None:
        parts, _, padded = sums.shape
        job = GradientsJob(channels, padded, epilogue.table, sums, parts, math.prod(z.shape[:3]), vectors, line)
        threads.run(join_gradients, job, padded // LANES, workspace)

    dz = dy
    if ctx.from_batch:
        join(pointwise.sum_gradients(z, dy, epilogue, workspace), line := workspace.empty(2, epilogue.channels))
        if needs_x or needs_weight:
            dz, _ = pointwise.epilogue_backward(z, dy, epilogue, line, workspace)
    elif block.norm is not None or block.activation != LINEAR or block.pool or any(needs_vectors):
        dz, sums = pointwise.epilogue_backward(z, dy, epilogue, None, workspace)
        if any(needs_vectors):
            join(sums, None)
    return *gradients(x, dz, block, ctx.resources, needs_x, needs_weight), vectors


def _gradients_by_pytorch(ctx: Any, inputs: list[Any], dy: Tensor) -> list[Tensor | None]:
    _, weight, bias, _, _ = inputs
    centre, _, _, inverse_deviation = ctx.epilogue.table[:, : len(weight)].double()
    stored = None if ctx.from_batch else (centre if bias is None else centre + bias.detach(), inverse_deviation)

    def repeat(x: Tensor, weight: Tensor, *vectors: Tensor | None) -> Tensor:
        planes = as_planes(x, weight.shape[1] * ctx.block.groups)
        return as_maps(ctx.block.in_pytorch(planes, weight, *vectors, stored))

    return gradients_by_pytorch(ctx.needs_input_grad[: len(inputs)], repeat, inputs, dy)

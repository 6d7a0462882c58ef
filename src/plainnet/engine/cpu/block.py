"""A fused block as one differentiable operation: z = conv(x), y = pool(relu((z - centre) * scale + shift))."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from plainnet.engine.cpu import pointwise
from plainnet.engine.cpu.convolution import convolve, filter_gradient
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.cpu.packing import as_maps, as_planes
from plainnet.engine.cpu.pointwise_kernels import Epilogue
from plainnet.engine.cpu.ties import may_be_quantised
from plainnet.engine.gradients import gradients_by_pytorch, needs_pytorch
from plainnet.engine.steps import Block, uses_batch_statistics


class Statistics(NamedTuple):
    """What batch norm takes for the convolution's output, bias included."""

    mean: np.ndarray
    inverse_deviation: np.ndarray
    from_batch: bool


def run_block(x: Tensor, block: Block, resources: Resources) -> Tensor:
    inputs = (x, *block.parameters())
    tracked = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    if tracked or uses_batch_statistics(block.norm):
        return _TrackedBlock.apply(*inputs, block, resources)
    # Nothing needs z, so each tile is finished before it leaves the cache.
    epilogue = _fixed_epilogue(block, resources)
    y = convolve(x, block, resources, epilogue, tracked=False)
    resources.workspace.keep((epilogue, [*(resources.prepared or {}).values()]))
    return y


def _fixed_epilogue(block: Block, resources: Resources) -> Epilogue:
    """With stored statistics, batch norm folds into one scale and shift. A frozen layer works them out once."""
    if block.norm is None:
        epilogue = pointwise.unchanged(len(block.weight))._replace(relu=block.relu is not None, window=1 + block.pool)
        is_usable = block.bias is not None and len(block.bias) == len(epilogue.shift) and block.bias.is_contiguous()
        if is_usable or block.bias is None:
            return epilogue._replace(shift=block.bias) if is_usable else epilogue
    if resources.prepared is None:
        return _epilogue(block, _stored_statistics(block))
    key = block.version_key()
    if (kept := resources.prepared.get("epilogue")) is None or kept[0] != key:
        kept = resources.prepared["epilogue"] = key, _epilogue(block, _stored_statistics(block))
    return kept[1]


def _values(tensor: Tensor | None, default: float, block: Block) -> np.ndarray:
    return np.full(len(block.weight), default) if tensor is None else tensor.detach().numpy().astype(np.float64)


@np.errstate(all="ignore")  # NaN passes through quietly, as in PyTorch
def _stored_statistics(block: Block) -> Statistics:
    if block.norm is None:
        return Statistics(_values(None, 0.0, block), _values(None, 1.0, block), False)
    variance = _values(block.norm.running_var, 1.0, block)
    return Statistics(_values(block.norm.running_mean, 0.0, block), (variance + block.norm.eps) ** -0.5, False)


@np.errstate(all="ignore")
def _batch_statistics(z: Tensor, block: Block, norm: nn.BatchNorm2d, workspace: Workspace) -> Statistics:
    """Measure the batch, and move the running statistics as `nn.BatchNorm2d` does."""
    mean, variance = (moment[: len(block.weight)] for moment in pointwise.mean_and_variance(z, workspace))
    mean = mean + _values(block.bias, 0.0, block)
    if norm.training and norm.track_running_stats:
        rate = norm.momentum
        count = math.prod(z.shape[:3])
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
            rate = 1 / int(norm.num_batches_tracked) if rate is None else rate
        for running, latest in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
            if running is not None and rate is not None:
                values = running.detach().numpy()
                values[:] = (1 - rate) * values.astype(np.float64) + rate * latest
    return Statistics(mean, (variance + norm.eps) ** -0.5, True)


@np.errstate(all="ignore")
def _epilogue(block: Block, statistics: Statistics) -> Epilogue:
    _, _, gain, shift = block.parameters()
    centre = statistics.mean - _values(block.bias, 0.0, block)
    scale = statistics.inverse_deviation * _values(gain, 1.0, block)
    rows = pointwise.per_channel(centre, scale, _values(shift, 0.0, block))
    return Epilogue(rows[0], rows[1], rows[2], relu=block.relu is not None, window=2 if block.pool else 1)


class _TrackedBlock(torch.autograd.Function):
    """Keeps x and z. The backward pass finds ReLU's and the pool's choices again from z."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, block, resources = arguments
        is_own_mask = block.norm is None and not block.pool  # ReLU's output shows its choices, and can stand for z
        z = convolve(inputs[0], block, resources, _fixed_epilogue(block, resources) if is_own_mask else None)
        if uses_batch_statistics(block.norm):
            ctx.statistics = _batch_statistics(z, block, block.norm, resources.workspace)
        else:
            ctx.statistics = _stored_statistics(block)
        ctx.block = block
        ctx.resources = resources
        ctx.save_for_backward(z, *inputs)
        if is_own_mask:
            ctx.epilogue = pointwise.unchanged(len(block.weight))._replace(relu=block.relu is not None)
            return z
        ctx.epilogue = _epilogue(block, ctx.statistics)
        quantised = may_be_quantised(resources.precision, min(block.weight.shape[:2]))
        return pointwise.epilogue_forward(z, ctx.epilogue, resources.workspace, quantised)

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        z, *inputs = ctx.saved_tensors
        if needs_pytorch(dy):
            return *_gradients_by_pytorch(ctx, inputs, dy), None, None
        x, weight = inputs[:2]
        block = ctx.block
        epilogue = ctx.epilogue
        statistics = ctx.statistics
        workspace = ctx.resources.workspace
        needs_x, needs_weight, *needs_vectors = ctx.needs_input_grad[:5]
        dy = dy.contiguous()
        filters = len(weight)

        if statistics.from_batch:
            sums = pointwise.sum_gradients(z, dy, epilogue, workspace)
        elif block.norm is None and block.relu is None and not block.pool and not any(needs_vectors):
            dz = dy
        else:
            dz, sums = pointwise.epilogue_backward(z, dy, epilogue, None, workspace)
        vectors = [None] * 3
        if statistics.from_batch or any(needs_vectors):
            total, centred_total = sums.numpy().sum(0, dtype=np.float64)[:, :filters]
            scale = epilogue.scale.numpy()[:filters]
            gain_gradient = centred_total * statistics.inverse_deviation
            bias_gradient = total * scale
            if statistics.from_batch:
                count = math.prod(z.shape[:3])
                slope = -scale * gain_gradient * statistics.inverse_deviation / count
                if needs_x or needs_weight:
                    line = pointwise.per_channel(slope, -bias_gradient / count)
                    dz, _ = pointwise.epilogue_backward(z, dy, epilogue, line, workspace)
                bias_gradient = 0 * (bias_gradient + slope)  # the mean takes the bias out again, though not a NaN
            vectors = [
                torch.from_numpy(values.astype(np.float32)) if needed else None  # type: ignore[misc]
                for values, needed in zip((bias_gradient, gain_gradient, total), needs_vectors, strict=True)
            ]
        weight_gradient = filter_gradient(x, dz, block, ctx.resources) if needs_weight else None
        dx = convolve(dz, block, ctx.resources, backward=True) if needs_x else None
        return dx, weight_gradient, *vectors, None, None


def _gradients_by_pytorch(ctx: Any, inputs: list[Any], dy: Tensor) -> list[Tensor | None]:
    mean, inverse_deviation, from_batch = ctx.statistics
    stored = None if from_batch else (torch.from_numpy(mean), torch.from_numpy(inverse_deviation))

    def repeat(x: Tensor, weight: Tensor, *vectors: Tensor | None) -> Tensor:
        planes = as_planes(x, weight.shape[1] * ctx.block.groups)
        return as_maps(ctx.block.in_pytorch(planes, weight, *vectors, stored))

    return gradients_by_pytorch(ctx.needs_input_grad[: len(inputs)], repeat, inputs, dy)

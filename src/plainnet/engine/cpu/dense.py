"""A dense layer as one differentiable operation. Its arithmetic is float32 at both precisions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.cpu.planning import ceil_divide
from plainnet.engine.cpu.pointwise import adding, padded
from plainnet.engine.patterns import is_plain
from plainnet.kernels import dense as kernels
from plainnet.kernels.dense import STRETCH, TERMS
from plainnet.kernels.target import LANES, PANEL, STRIP

_ROWS_PER_TASK = 128
_MOST_ROWS_BOUND_BY_MEMORY = 3  # beyond this, nearly every weight is needed by some image
_TASKS_PER_THREAD = 4
_PARTS_OF_DEPTH = 16  # whatever the thread count, so that sums have one order
_TINY = 1e-30


def run_dense(x: Tensor, weight: Tensor, bias: Tensor | None, resources: Resources) -> Tensor:
    """`F.linear` on (images, inputs), for a contiguous weight."""
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        y = _TrackedProduct.apply(x, weight, resources)
    else:
        y = _forward(x, weight, resources)
    return y.clone() if bias is None else y + bias  # either way a tensor in PyTorch's own memory


def _product(left: Tensor, right: Tensor, transposed: bool, workspace: Workspace) -> Tensor:
    (rows, depth) = left.shape
    columns = right.shape[0 if transposed else 1]
    stretch = STRETCH
    while not transposed and stretch > STRIP and ceil_divide(columns, stretch) < 2 * torch.get_num_threads():
        stretch //= 2
    block = (min(rows, _ROWS_PER_TASK), STRIP if transposed else stretch, (stretch // LANES).bit_length() - 1)
    down = ceil_divide(rows, block[0])
    runs = ceil_divide(depth, TERMS)
    slot = block[0] * (2 * TERMS + 1)
    entries = workspace.empty(down, runs, slot)
    out = workspace.empty(rows, columns)
    strides = (left.stride(0), left.stride(1))
    in_int16 = right.dtype is torch.int16
    job = kernels.MatrixJob(
        left, strides, entries, slot, right, transposed, in_int16, out, rows, depth, columns, *block
    )
    threads.run(kernels.list_entries, job, down * runs, workspace)
    scratch_size = TERMS * STRIP + (block[0] + 1) * block[1]
    threads.run(kernels.multiply_matrices, job, down * ceil_divide(columns, block[1]), workspace, scratch_size)
    return out


class _ByInput(NamedTuple):
    """weight[i, j] = scales[i] * table[j, i] * input_scales[j], so that the weights of each input lie side by side."""

    table: Tensor
    scales: Tensor
    input_scales: Tensor | None


def _by_input(weight: Tensor, in_int16: bool) -> _ByInput | None:
    """None if a skipped zero could hide a NaN."""
    outputs, inputs = weight.shape
    if not torch.stack(torch.aminmax(weight)).isfinite().all():
        return None
    strips = [slice(first, min(first + PANEL, outputs)) for first in range(0, outputs, PANEL)]  # which fit the cache
    table = (
        Workspace().empty(inputs, padded(outputs) // (1 + in_int16)).view(torch.int16 if in_int16 else torch.float32)
    )
    table[:, outputs:] = 0
    scales = weight.new_ones(outputs)
    if not in_int16:
        for strip in strips:
            table[:, strip] = weight[strip].T
        return _ByInput(table, scales, None)
    # Without a scale of their own, the small weights of a large input would round to nothing.
    input_scales = weight.new_zeros(inputs)
    for strip in strips:
        sizes = weight[strip].abs()
        input_scales.addmv_(sizes.T, 1 / (outputs * sizes.mean(1).clamp(min=_TINY)))
    divisors = input_scales.clamp(min=_TINY)
    for strip in strips:
        even = weight[strip] / divisors
        scales[strip] = torch.maximum(even.amax(1), -even.amin(1)).clamp(min=_TINY) / torch.iinfo(torch.int16).max
        table[:, strip] = even.div_(scales[strip, None]).round_().T
    return _ByInput(table, scales, input_scales)


def _forward(x: Tensor, weight: Tensor, resources: Resources) -> Tensor:
    workspace, precision, prepared, _ = resources
    fast = precision == "fast"
    rows = x.shape[0]
    if rows > _MOST_ROWS_BOUND_BY_MEMORY and not fast:  # a second copy of the weights would gain little
        prepared = None
    if prepared is not None and "by input" not in prepared:
        prepared["by input"] = _by_input(weight, fast)
    if prepared is None or prepared["by input"] is None:
        return _product(x, weight, True, workspace) if rows > _MOST_ROWS_BOUND_BY_MEMORY else x @ weight.T
    table, scales, input_scales = prepared["by input"]
    x = x if input_scales is None else x * input_scales
    if rows > _MOST_ROWS_BOUND_BY_MEMORY:
        return _product(x, table, False, workspace)[:, : len(scales)] * scales
    return _active_rows(x.contiguous(), table, workspace)[:, : scales.shape[0]] * scales


@threads.queued
def _active_rows(x: Tensor, table: Tensor, workspace: Workspace) -> Tensor:
    rows, depth = x.shape
    columns = table.shape[1]
    strips = ceil_divide(_TASKS_PER_THREAD * torch.get_num_threads(), _PARTS_OF_DEPTH)
    width = max(STRETCH, padded(columns // strips))
    sums = workspace.empty(_PARTS_OF_DEPTH, rows, columns)
    sizes = rows, depth, columns, ceil_divide(depth, _PARTS_OF_DEPTH), width
    job = kernels.ActiveRowsJob(x, table, table.dtype is torch.int16, sums, *sizes)
    threads.run(kernels.add_active_rows, job, _PARTS_OF_DEPTH * ceil_divide(columns, width), workspace)
    threads.run_together([adding(sums, total := workspace.empty(rows, columns))], workspace)
    return total


class _TrackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, resources: Resources) -> Tensor:
        ctx.workspace = resources.workspace
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, resources)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight) = ctx.saved_tensors
        (needs_x, needs_weight, _) = ctx.needs_input_grad

        def multiply(left: Tensor, right: Tensor) -> Tensor:
            if torch.is_grad_enabled() or not is_plain(left):  # second derivatives and batched gradients
                return left @ right
            return _product(left, right.contiguous(), False, ctx.workspace)

        return multiply(dy, weight) if needs_x else None, multiply(dy.T, x) if needs_weight else None, None

"""Plan and launch the Winograd kernels. Maps are (images, height, width, channels padded to whole vectors)."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.engine.cpu import threads
from plainnet.engine.cpu import winograd_kernels as kernels
from plainnet.engine.cpu.filters import STAGING, FiltersJob, Weights, prepare_filters
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.pointwise import maps, padded, unchanged
from plainnet.engine.cpu.pointwise_kernels import Finish
from plainnet.engine.cpu.schemes import SCHEMES, choose_scheme
from plainnet.engine.cpu.target import LANES, PANEL, ROWS
from plainnet.engine.cpu.tiles import PatchesJob, Plan, prepare_patches

PreparedFilters = dict[tuple[int, bool], Tensor]
"""A frozen layer's transformed filters, by scheme and by whether they serve the data gradient."""

_TILES_PER_BLOCK = 48
_TERMS = 32  # Winograd magnifies the rounding of its sums, and short sums round less
_CACHED_FLOATS = 500_000  # a larger panel of filters is worth prefetching


def _ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


@lru_cache(maxsize=1024)
def _plan(shape: torch.Size, inputs: int, outputs: int, padding: int, workers: int, summing: bool) -> tuple[Plan, bool]:
    """The plan for an input of `shape`, and whether tasks divide the filters among them instead of the tiles.

    Tasks share one of the two transformed arrays, which goes through memory, so that is the smaller one.
    `summing` plans the filter gradient, whose sums run over tiles.
    """
    images, height, width, channels = shape
    index = choose_scheme(height, width, padding)
    side, points = SCHEMES[index].output.shape
    down, across = (_ceil_divide(size + 2 * padding - 2, side) for size in (height, width))
    tiles, panels = images * down * across, _ceil_divide(outputs, PANEL)
    most_parts = _ceil_divide(tiles, _TILES_PER_BLOCK)  # each part reads all the filters, or keeps sums for them
    by_filters = tiles <= outputs and panels >= min(workers, most_parts)

    parts = 1 if by_filters else min(workers, most_parts)
    blocks = parts * _ceil_divide(tiles, parts * _TILES_PER_BLOCK)
    block = ROWS * _ceil_divide(tiles, blocks * ROWS)
    blocks = _ceil_divide(tiles, block)
    patch_row = channels + LANES  # each spare vector keeps a power-of-two step from crowding one cache set
    plan = Plan(
        scheme=index,
        points=points,
        side=side,
        border=padding - SCHEMES[index].built_in_padding,
        down=down,
        across=across,
        tiles=tiles,
        block=block,
        inputs=inputs,
        outputs=padded(outputs),
        patch_row=patch_row,
        patch_step=block * patch_row + LANES,
        filter_step=inputs * PANEL + LANES,
        product_step=block * PANEL + LANES,
        blocks_per_task=_ceil_divide(blocks, parts),
        panels_per_task=1 if by_filters else panels,
        terms=block if summing else _TERMS,
        prefetch_maps=not by_filters,
        prefetch_operands=by_filters or points**2 * inputs * PANEL > _CACHED_FLOATS,
        zeros=unchanged(max(channels, PANEL)).centre,
    )
    return plan, by_filters


def _panels(plan: Plan) -> int:
    return _ceil_divide(plan.outputs, PANEL)


def _tasks(plan: Plan) -> int:
    return _ceil_divide(plan.tiles, plan.block * plan.blocks_per_task) * _panels(plan) // plan.panels_per_task


def _scratch_size(plan: Plan, by_filters: bool) -> int:
    return STAGING + plan.points**2 * (plan.product_step + (plan.filter_step if by_filters else plan.patch_step))


def _weights(weight: Tensor) -> Weights:
    filters, channels = weight.shape[:2]
    if filters % LANES or channels % LANES:
        weight = F.pad(weight, (0, 0, 0, 0, 0, -channels % LANES, 0, -filters % LANES))
    channels_last = weight.is_contiguous(memory_format=torch.channels_last)
    return Weights(weight if channels_last else weight.contiguous(), weight.shape[1], channels_last)


def _patches(plan: Plan, x: Tensor, shared: bool, workspace: Workspace) -> PatchesJob:
    if not shared:
        return PatchesJob(plan, maps(x), None)
    blocks = _ceil_divide(plan.tiles, plan.block)
    job = PatchesJob(plan, maps(x), workspace.empty(blocks, plan.points**2, plan.patch_step))
    threads.run(prepare_patches, job, _ceil_divide(plan.tiles, ROWS), workspace)
    return job


def _filters(plan: Plan, weight: Tensor, backward: bool, shared: bool, workspace: Workspace) -> FiltersJob:
    if not shared:
        return FiltersJob(plan, _weights(weight), backward, None)
    job = FiltersJob(plan, _weights(weight), backward, workspace.empty(_panels(plan), plan.points**2, plan.filter_step))
    threads.run(prepare_filters, job, _panels(plan), workspace, STAGING)
    return job


def convolve(
    x: Tensor,
    weight: Tensor,
    padding: int,
    workspace: Workspace,
    prepared: PreparedFilters | None = None,
    finish: Finish | None = None,
    backward: bool = False,
) -> Tensor:
    """Convolve and `finish`. With `backward`, take the output's gradient for `x` and return the input's."""
    outputs, inputs = weight.shape[:2]
    if backward:
        outputs, inputs, padding = inputs, outputs, 2 - padding
    plan, by_filters = _plan(x.shape, inputs, outputs, padding, torch.get_num_threads(), False)
    finish = finish or unchanged(plan.outputs)
    height, width = ((size + 2 * padding - 2) // finish.window for size in x.shape[1:3])
    y = workspace.empty(len(x), height, width, plan.outputs)
    if prepared is None:
        layer = _filters(plan, weight, backward, not by_filters, workspace)
    else:
        if (key := (plan.scheme, backward)) not in prepared:
            prepared[key] = _filters(plan, weight, backward, True, Workspace()).filters
        layer = FiltersJob(plan, Weights(None, 0, 0), backward, prepared[key])
    source = _patches(plan, x, by_filters, workspace)
    job = kernels.ConvolveJob(source, by_filters, layer, layer.filters is not None, finish, maps(y))
    threads.run(kernels.convolve, job, _tasks(plan), workspace, _scratch_size(plan, by_filters))
    return y


def filter_gradient(x: Tensor, dz: Tensor, weight: Tensor, padding: int, workspace: Workspace) -> Tensor:
    """The gradient of `weight`, in its layout, from the input `x` and the output's gradient `dz`."""
    outputs, inputs = weight.shape[:2]
    plan, by_filters = _plan(x.shape, inputs, outputs, padding, torch.get_num_threads(), True)
    channels_last = not weight.is_contiguous()
    if channels_last:
        gradient = workspace.empty(plan.outputs, 3, 3, padded(inputs)).permute(0, 3, 1, 2)
    else:
        gradient = workspace.empty(plan.outputs, padded(inputs), 3, 3)
    parts = _tasks(plan)
    sums = None if by_filters else workspace.empty(parts, _panels(plan), plan.points**2, plan.filter_step)
    result = kernels.GradientSums(plan, sums, parts, Weights(gradient, padded(inputs), channels_last))
    job = kernels.CorrelateJob(_patches(plan, x, by_filters, workspace), by_filters, maps(dz), result)
    threads.run(kernels.correlate, job, parts, workspace, _scratch_size(plan, by_filters))
    if not by_filters:
        threads.run(kernels.gather_gradient, result, _panels(plan), workspace, STAGING)
    return gradient if gradient.shape == weight.shape else gradient[:outputs, :inputs].clone()

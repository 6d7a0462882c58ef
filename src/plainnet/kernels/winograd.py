"""Winograd convolution: transform, multiply, transform back.

convolve     Y  = A^T [sum over channels of (G W G^T) * (B^T X B)] A
correlate    dW = G^T [sum over tiles of (A dY A^T) * (B^T X B)] G
"""

from typing import Any, NamedTuple

from plainnet.kernels.filters import FiltersJob, Weights, next_span, restore_panel, runs_in
from plainnet.kernels.finish import FinishJob, Output
from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.microkernels import Grid
from plainnet.kernels.pointwise import Maps
from plainnet.kernels.products import Prefetch, ProductJob, Shape, spread
from plainnet.kernels.quantise import over_tiles
from plainnet.kernels.simd import Floats, call
from plainnet.kernels.target import LANES, PANEL
from plainnet.kernels.tiles import (
    PatchesJob,
    Plan,
    following,
    locate,
    panel_width,
    patches_of,
    positions,
    share,
    tiles_in,
    window,
)
from plainnet.kernels.transforms import FromWindow


@helper
def next_block(plan: Plan, shape: Shape, maps: Maps, block: int, panel: int, is_ours: bool) -> Prefetch:
    """This panel's share of what the next block of tiles will reach in `maps`.

    Tiles move through a map at an even rate, at most a patch's height ahead of the proportional place.
    """
    row = maps.width * maps.channels
    length = plan.block * maps.height * row // (plan.down * plan.across * plan.panels_per_task)
    start = ((block + 1) * plan.panels_per_task + panel) * length + min(plan.points, maps.height) * row
    return spread(shape, maps.data + start, length if is_ours and not plan.shares_patches else 0)


@helper
def later_positions(plan: Plan, shape: Shape, operand: Grid) -> Prefetch:
    return spread(shape, operand.start + operand.step, plan.points**2 * operand.step if plan.prefetch_operands else 0)


@helper
def multiplier(plan: Plan, panel: int) -> int:
    return plan.multiply if panel_width(plan, panel) == PANEL else plan.multiply_last


class ConvolveJob(NamedTuple):
    source: PatchesJob
    weights: Weights
    backward: int
    filters: Floats
    """Transformed, if tasks share them. Otherwise they share the patches."""
    finish: int
    """The address of that kernel."""
    output: Output


@kernel(ConvolveJob)
def convolve(jobs: Any, task: int, scratch: Floats) -> None:
    source, weights, backward, shared_filters, finish, output = jobs[0]
    plan = source.plan
    products = Grid(scratch + plan.staging, PANEL, 1, plan.product_step)
    own = products.start + plan.points**2 * plan.product_step
    length, runs = runs_in(plan)
    _, blocks, panels = share(plan, task)
    for block in blocks:
        patches = patches_of(source, block, own, scratch)
        for panel in panels:
            start = shared_filters + panel * plan.points**2 * plan.filter_step if plan.shares_filters else own
            for first in range(0, plan.inputs, plan.span):
                layer = FiltersJob(plan, weights, backward, own, panel, first)
                if not plan.shares_filters and block == blocks.start:
                    for run in range(first // length, min(runs, -(-(first + plan.span) // length))):
                        call(plan.prepare_filters, layer, panel * runs + run, scratch)
                shape = Shape(plan.points**2, tiles_in(plan, block), min(plan.span, plan.depth - first), plan.terms)
                left = Grid(patches + first, plan.patch_row, 1, plan.patch_step)
                filters = Grid(start, PANEL, 1, plan.filter_step)
                later_left = later_positions(plan, shape, left)
                later_right = later_positions(plan, shape, filters)
                if plan.streamed:
                    later_left = spread(shape, own, 0)
                    later_right = next_span(layer, panel, first + plan.span)
                job = ProductJob(
                    shape,
                    left,
                    filters,
                    products,
                    first,
                    later_left,
                    later_right,
                    next_block(plan, shape, source.x, block, panel, block + 1 < blocks.stop),
                    next_block(plan, shape, output.y, block, panel, block + 1 < blocks.stop),
                )
                call(multiplier(plan, panel), job, 0, scratch)
            call(finish, FinishJob(plan, products.start, panel, output), block, scratch)


class CorrelateJob(NamedTuple):
    source: PatchesJob
    dz: Maps
    gradient: Weights
    part_step: int
    """Each part of the tiles has a gradient of its own."""


@kernel(CorrelateJob)
def correlate(jobs: Any, task: int, scratch: Floats) -> None:
    source, dz, gradient, part_step = jobs[0]
    plan = source.plan
    panel_size = plan.points**2 * plan.filter_step
    gradients = Grid(scratch + plan.staging, PANEL, 1, plan.product_step)
    all_sums = gradients.start + plan.points**2 * plan.product_step
    part, blocks, panels = share(plan, task)
    own_gradient = Weights(gradient.data + part * part_step, gradient.channels, gradient.channels_last)
    for block in blocks:
        patches = patches_of(source, block, all_sums + len(panels) * panel_size, scratch)
        tiles = tiles_in(plan, block)
        for panel in panels:
            width = panel_width(plan, panel)
            place = locate(plan, block * plan.block)
            for index in range(tiles):
                target = positions(plan, gradients.start + index * PANEL, plan.product_step, LANES)
                tile = FromWindow(window(plan, dz, place, 0, panel * PANEL), target)
                call(plan.transform_output, tile, width // LANES, scratch)
                place = following(plan, place)
            if plan.quantised:
                runs = over_tiles(gradients.start, PANEL, plan.product_step, width, tiles)
                call(plan.quantise_lanes, runs, plan.points**2, scratch)
            left = Grid(patches, 1, plan.patch_row, plan.patch_step)
            sums = Grid(all_sums + (panel - panels.start) * panel_size, PANEL, 1, plan.filter_step)
            shape = Shape(plan.points**2, plan.inputs, -(-tiles // 2) if plan.quantised else tiles, plan.terms)
            job = ProductJob(
                shape,
                left,
                gradients,
                sums,
                block - blocks.start,
                later_positions(plan, shape, left),
                later_positions(plan, shape, sums),
                next_block(plan, shape, source.x, block, panel, block + 1 < blocks.stop),
                next_block(plan, shape, dz, block, panel, block + 1 < blocks.stop),
            )
            call(multiplier(plan, panel), job, 0, scratch)
            if block + 1 == blocks.stop:
                restore_panel(plan, sums.start, panel, own_gradient, scratch)

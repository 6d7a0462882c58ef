"""Winograd convolution: transform, multiply, transform back.

convolve     Y  = A^T [sum over channels of (G W G^T) * (B^T X B)] A
correlate    dW = G^T [sum over tiles of (A dY A^T) * (B^T X B)] G
"""

from typing import Any, NamedTuple

from plainnet.engine.cpu.filters import FiltersJob, Weights, next_span, restore_panel, transform_panel
from plainnet.engine.cpu.jit import helper, kernel
from plainnet.engine.cpu.microkernels import Grid, Window, transform
from plainnet.engine.cpu.pointwise_kernels import Epilogue, Maps, epilogue_pixel, pixel
from plainnet.engine.cpu.products import Prefetch, Product, multiply, spread
from plainnet.engine.cpu.quantise import quantise_tiles
from plainnet.engine.cpu.simd import Floats, load, store
from plainnet.engine.cpu.target import LANES, PANEL
from plainnet.engine.cpu.tiles import (
    PatchesJob,
    Plan,
    locate,
    panel_width,
    patches_of,
    positions,
    share,
    tiles_in,
    window,
)

transform_output = transform(lambda scheme: scheme.output, Grid)
transform_output_gradient = transform(lambda scheme: scheme.output.T, Window)


@helper
def next_block(plan: Plan, product: Product, maps: Maps, block: int, panel: int) -> Prefetch:
    """This panel's share of what the next block of tiles will reach in `maps`.

    Tiles move through a map at an even rate, at most a patch's height ahead of the proportional place.
    """
    row = maps.width * maps.channels
    length = plan.block * maps.height * row // (plan.down * plan.across * plan.panels_per_task)
    start = ((block + 1) * plan.panels_per_task + panel) * length + min(plan.points, maps.height) * row
    return spread(product, maps.data + start, 0 if plan.by_filters else length)


@helper
def later_positions(plan: Plan, product: Product, operand: Grid) -> Prefetch:
    return spread(product, operand.start + operand.step, plan.points**2 * operand.step if plan.prefetch_operands else 0)


class ConvolveJob(NamedTuple):
    """Patches or filters that are not ready are transformed by the task that needs them. Never both."""

    source: PatchesJob
    layer: FiltersJob
    filters_ready: int
    epilogue: Epilogue
    first_output: int
    """Where this group's channels begin in `epilogue` and `y`."""
    y: Maps


@helper
def store_tile(job: ConvolveJob, tile: int, panel: int, products: Floats, staging: Floats) -> None:
    plan = job.source.plan
    y = job.y
    window = job.epilogue.window
    width = panel_width(plan, panel)
    line = plan.side * PANEL
    channel = job.first_output + panel * PANEL
    source = positions(plan, products, plan.product_step, LANES)
    transform_output(plan.scheme, source, Grid(staging, line, PANEL, LANES), width // LANES)
    image, top, left = locate(plan, tile)
    top = top // window
    left = left // window
    side = plan.side // window
    for row in range(min(side, y.height - top)):
        for column in range(min(side, y.width - left)):
            z = staging + (row * line + column * PANEL) * window
            target = pixel(y, image, top + row, left + column)
            epilogue_pixel(job.epilogue, channel, width, z, line, PANEL, target + channel)


@kernel(ConvolveJob)
def convolve(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    plan = job.source.plan
    layer = job.layer
    products = Grid(scratch + plan.staging, PANEL, 1, plan.product_step)
    own = products.start + plan.points**2 * plan.product_step
    _, blocks, panels = share(plan, task)
    for block in blocks:
        patches = patches_of(job.source, block, own, scratch)
        tiles = tiles_in(plan, block)
        for panel in panels:
            start = layer.filters + panel * plan.points**2 * plan.filter_step if job.filters_ready else own
            for first in range(0, plan.inputs, plan.span):
                if not job.filters_ready and block == blocks.start:
                    transform_panel(layer, panel, first, own, scratch)
                depth = min(plan.span, plan.depth - first)
                product = Product(plan.points**2, tiles, depth, panel_width(plan, panel), plan.terms, plan.quantised)
                left = Grid(patches + first, plan.patch_row, 1, plan.patch_step)
                filters = Grid(start, PANEL, 1, plan.filter_step)
                prefetches = (
                    next_block(plan, product, job.source.x, block, panel),
                    next_block(plan, product, job.y, block, panel),
                    spread(product, own, 0) if plan.streamed else later_positions(plan, product, left),
                    next_span(layer, panel, first + plan.span)
                    if plan.streamed
                    else later_positions(plan, product, filters),
                )
                multiply(product, left, filters, products, first > 0, prefetches)
            for index in range(tiles):
                store_tile(job, block * plan.block + index, panel, products.start + index * PANEL, scratch)


class GradientSums(NamedTuple):
    plan: Plan
    sums: Floats
    """(part, panel, position, input channel, PANEL): the transformed gradient from each part of the tiles."""
    parts: int
    gradient: Weights


class CorrelateJob(NamedTuple):
    """With patches shared, a task sums one panel over all tiles and finishes it. Otherwise it sums one part."""

    source: PatchesJob
    dz: Maps
    result: GradientSums


@kernel(CorrelateJob)
def correlate(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    plan = job.source.plan
    panel_size = plan.points**2 * plan.filter_step
    gradients = Grid(scratch + plan.staging, PANEL, 1, plan.product_step)
    own = gradients.start + plan.points**2 * plan.product_step
    part, blocks, panels = share(plan, task)
    for block in blocks:
        patches = patches_of(job.source, block, own, scratch)
        tiles = tiles_in(plan, block)
        for panel in panels:
            width = panel_width(plan, panel)
            for index in range(tiles):
                target = positions(plan, gradients.start + index * PANEL, plan.product_step, LANES)
                source = window(plan, job.dz, block * plan.block + index, 0, panel * PANEL)
                transform_output_gradient(plan.scheme, source, target, width // LANES)
            for position in range(plan.points**2 if plan.quantised else 0):
                quantise_tiles(gradients.start + position * plan.product_step, PANEL, width, tiles)
            start = own if plan.by_filters else job.result.sums + (part * len(panels) + panel) * panel_size
            left = Grid(patches, 1, plan.patch_row, plan.patch_step)
            sums = Grid(start, PANEL, 1, plan.filter_step)
            depth = -(-tiles // 2) if plan.quantised else tiles
            product = Product(plan.points**2, plan.inputs, depth, width, plan.terms, plan.quantised)
            prefetches = (
                next_block(plan, product, job.source.x, block, panel),
                next_block(plan, product, job.dz, block, panel),
                later_positions(plan, product, left),
                later_positions(plan, product, sums),
            )
            multiply(product, left, gradients, sums, block > blocks.start, prefetches)
    if plan.by_filters:
        restore_panel(plan, own, panels.start, job.result.gradient, scratch)


@kernel(GradientSums)
def gather_gradient(jobs: Any, panel: int, scratch: Floats) -> None:
    """Add up the parts, always in the same order, and transform back."""
    plan, sums, parts, gradient = jobs[0]
    panel_size = plan.points**2 * plan.filter_step
    total = sums + panel * panel_size
    for part in range(1, parts):
        other = total + part * plan.panels_per_task * panel_size
        for index in range(0, panel_size, LANES):
            store(total + index, load(total + index) + load(other + index))
    restore_panel(plan, total, panel, gradient, scratch)

"""Winograd convolution: transform, multiply, transform back.

Tiles are taken a block at a time and output channels a panel at a time, so that each stage finds the one before in
the cache. The transformed arrays are, with a position for each cell of the scheme's grid:

    patches   (block, position, tile, input channel)     B^T X B
    filters   (panel, position, input channel, PANEL)    G W G^T
    products  (position, tile, PANEL)                    patches @ filters
"""

from typing import Any, NamedTuple

from plainnet.engine.cpu.jit import helper, kernel
from plainnet.engine.cpu.microkernels import Grid, Window, multiply_tile, prefetch, transform, transpose
from plainnet.engine.cpu.pointwise_kernels import Finish, Maps, finish_pixel, pixel
from plainnet.engine.cpu.simd import Floats, load, store
from plainnet.engine.cpu.target import LANES, PANEL, ROWS

transform_input = transform(lambda scheme: scheme.input, Window)
transform_filter = transform(lambda scheme: scheme.filter, Grid)
transform_output = transform(lambda scheme: scheme.output, Grid)
# The filter gradient is G^T [sum over tiles of (A dY A^T) * (B^T X B)] G.
transform_output_gradient = transform(lambda scheme: scheme.output.T, Window)
transform_filter_gradient = transform(lambda scheme: scheme.filter.T, Grid)

SQUARE = LANES * LANES
STAGING = 18 * SQUARE
"""Floats at the start of each thread's scratch, for one tile or two copies of LANES x LANES filters."""


class Plan(NamedTuple):
    """How one convolution is cut up. Steps and sizes are in floats."""

    scheme: int
    points: int
    """The side of the transformed grid."""
    side: int
    """The side of an output tile."""
    border: int
    """How far a patch starts above and left of its tile."""
    down: int
    across: int
    tiles: int
    block: int
    """Tiles in a block."""
    inputs: int
    """Input channels, without padding."""
    outputs: int
    """Output channels, padded to whole vectors."""
    patch_row: int
    patch_step: int
    filter_step: int
    product_step: int
    blocks_per_task: int
    panels_per_task: int
    terms: int
    """Products that are summed by themselves before they join the total."""
    prefetch_maps: int
    prefetch_operands: int
    zeros: Floats


class Weights(NamedTuple):
    """A layer's weights, (filters, channels, 3, 3), with both counts padded to whole vectors."""

    data: Floats
    channels: int
    channels_last: int


@helper
def locate(plan: Plan, tile: int) -> tuple[int, int, int]:
    """The image, and the top row and left column of the output, where a tile lies."""
    line, column = divmod(tile, plan.across)
    image, row = divmod(line, plan.down)
    return image, row * plan.side, column * plan.side


@helper
def window(plan: Plan, maps: Maps, tile: int, border: int, channel: int) -> Window:
    image, top, left = locate(plan, tile)
    top, left = top - border, left - border
    grid = Grid(pixel(maps, image, top, left) + channel, maps.width * maps.channels, maps.channels, LANES)
    return Window(grid, top, left, maps.height, maps.width, plan.zeros)


@helper
def positions(plan: Plan, start: Floats, position_step: int, step: int) -> Grid:
    return Grid(start, plan.points * position_step, position_step, step)


@helper
def panel_width(plan: Plan, panel: int) -> int:
    return min(PANEL, plan.outputs - panel * PANEL)


@helper
def share(plan: Plan, task: int) -> tuple[int, range, range]:
    """Which part of the tiles a task has, the blocks in that part, and the task's panels."""
    blocks, panels = -(-plan.tiles // plan.block), -(-plan.outputs // PANEL)
    part, group = divmod(task, -(-panels // plan.panels_per_task))
    return (
        part,
        range(part * plan.blocks_per_task, min((part + 1) * plan.blocks_per_task, blocks)),
        range(group * plan.panels_per_task, min((group + 1) * plan.panels_per_task, panels)),
    )


@helper
def transform_patches(plan: Plan, x: Maps, first: int, count: int, patches: Floats) -> None:
    for index in range(count):
        target = positions(plan, patches + index * plan.patch_row, plan.patch_step, LANES)
        transform_input(plan.scheme, window(plan, x, first + index, plan.border, 0), target, x.channels // LANES)


@helper
def filter_square(weights: Weights, first_filter: int, first_channel: int) -> tuple[Floats, int, int, int]:
    """Where LANES x LANES filters start, the step between their nine runs of LANES floats, and the steps between
    taps and between channels once each run has been transposed."""
    start = weights.data + first_filter * weights.channels * 9
    if weights.channels_last:
        return start + first_channel, weights.channels, SQUARE, LANES
    return start + first_channel * 9, LANES, LANES, 9 * LANES


@helper
def transform_panel(plan: Plan, weights: Weights, backward: int, panel: int, filters: Floats, staging: Floats) -> None:
    """One panel of filters. For the data gradient (`backward`) they are rotated, and inputs and outputs swap."""
    width = panel_width(plan, panel)
    for first_input in range(0, plan.inputs, LANES):
        for lane in range(0, width, LANES):
            first_output = panel * PANEL + lane
            corner = (first_input, first_output) if backward else (first_output, first_input)
            start, run_step, tap, channel = filter_square(weights, *corner)
            for run in range(9):
                transpose(start + run * run_step, weights.channels * 9, staging + run * SQUARE, LANES)
            source = Grid(staging, 3 * tap, tap, channel)
            if backward:
                for index in range(9):
                    transpose(staging + index * tap, channel, staging + (17 - index) * SQUARE, LANES)
                source = Grid(staging + 9 * SQUARE, 3 * SQUARE, SQUARE, LANES)
            target = positions(plan, filters + (first_input * PANEL + lane), plan.filter_step, PANEL)
            transform_filter(plan.scheme, source, target, min(LANES, plan.inputs - first_input))


class Errand(NamedTuple):
    """Memory that will be needed soon."""

    start: Floats
    length: int


@helper
def next_block(plan: Plan, maps: Maps, block: int, panel: int) -> Errand:
    """This panel's share of what the next block of tiles will reach in `maps`.

    Tiles move through a map at an even rate, at most a patch's height ahead of the proportional place.
    """
    row = maps.width * maps.channels
    length = plan.block * maps.height * row // (plan.down * plan.across * plan.panels_per_task)
    start = ((block + 1) * plan.panels_per_task + panel) * length + min(plan.points, maps.height) * row
    return Errand(maps.data + start, length if plan.prefetch_maps else 0)


@helper
def later_positions(plan: Plan, start: Floats, step: int) -> Errand:
    return Errand(start + step, plan.points**2 * step if plan.prefetch_operands else 0)


@helper
def errands_for(
    plan: Plan, x: Maps, y: Maps, block: int, panel: int, patches: Floats, filters: Floats
) -> tuple[Errand, ...]:
    return (
        next_block(plan, x, block, panel),
        next_block(plan, y, block, panel),
        later_positions(plan, patches, plan.patch_step),
        later_positions(plan, filters, plan.filter_step),
    )


@helper
def multiply(
    plan: Plan, shape: tuple[int, int, int], left: Grid, right: Grid, out: Grid, add: bool, errands: tuple[Errand, ...]
) -> None:
    """out = left @ right at every position, for `shape` = (rows, depth, width). Each `step` is a position's.

    Memory would be idle here and the transforms would wait for it, so `errands` are run between register tiles.
    """
    rows, depth, width = shape
    turn, turns = 0, plan.points**2 * -(-rows // ROWS) * -(-depth // plan.terms)
    portions = (
        errands[0].length // turns,
        errands[1].length // turns,
        errands[2].length // turns,
        errands[3].length // turns,
    )
    for position in range(plan.points**2):
        for first in range(0, depth, plan.terms):
            for row in range(0, rows, ROWS):
                for index in range(4):
                    prefetch(errands[index].start + turn * portions[index], portions[index])
                turn += 1
                multiply_tile(
                    min(ROWS, rows - row),
                    width // LANES,
                    min(plan.terms, depth - first),
                    left.start + (position * left.step + row * left.row + first * left.column),
                    left.row,
                    left.column,
                    right.start + (position * right.step + first * PANEL),
                    out.start + (position * out.step + row * PANEL),
                    add or first > 0,
                )


class PatchesJob(NamedTuple):
    plan: Plan
    x: Maps
    patches: Floats


@kernel(PatchesJob)
def prepare_patches(jobs: Any, task: int, scratch: Floats) -> None:
    """Transform ROWS patches, for tasks that will all read them."""
    plan, first = jobs[0].plan, task * ROWS
    block, index = divmod(first, plan.block)
    patches = jobs[0].patches + (block * plan.points**2 * plan.patch_step + index * plan.patch_row)
    transform_patches(plan, jobs[0].x, first, min(ROWS, plan.tiles - first), patches)


class FiltersJob(NamedTuple):
    plan: Plan
    weights: Weights
    backward: int
    filters: Floats


@kernel(FiltersJob)
def prepare_filters(jobs: Any, panel: int, scratch: Floats) -> None:
    plan, weights, backward, filters = jobs[0]
    transform_panel(plan, weights, backward, panel, filters + panel * plan.points**2 * plan.filter_step, scratch)


@helper
def patches_of(source: PatchesJob, ready: int, block: int, scratch: Floats) -> tuple[Floats, int, int]:
    """A block's transformed patches, made in `scratch` unless they are `ready`; its first tile; its tile count."""
    plan, first = source.plan, block * source.plan.block
    count = min(plan.block, plan.tiles - first)
    if ready:
        return source.patches + block * plan.points**2 * plan.patch_step, first, count
    transform_patches(plan, source.x, first, count, scratch)
    return scratch, first, count


class ConvolveJob(NamedTuple):
    """Patches or filters that are not ready are transformed by the task that needs them. Never both."""

    source: PatchesJob
    patches_ready: int
    layer: FiltersJob
    filters_ready: int
    finish: Finish
    y: Maps


@helper
def finish_tile(job: ConvolveJob, tile: int, panel: int, products: Floats, staging: Floats) -> None:
    plan, y, window = job.source.plan, job.y, job.finish.window
    width, line = panel_width(plan, panel), plan.side * PANEL
    source = positions(plan, products, plan.product_step, LANES)
    transform_output(plan.scheme, source, Grid(staging, line, PANEL, LANES), width // LANES)
    image, top, left = locate(plan, tile)
    top, left, side = top // window, left // window, plan.side // window
    for row in range(min(side, y.height - top)):
        for column in range(min(side, y.width - left)):
            z, target = staging + (row * line + column * PANEL) * window, pixel(y, image, top + row, left + column)
            finish_pixel(job.finish, panel * PANEL, width, z, line, PANEL, target + panel * PANEL)


@kernel(ConvolveJob)
def convolve(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    plan, layer = job.source.plan, job.layer
    products = scratch + STAGING
    own = products + plan.points**2 * plan.product_step
    _, blocks, panels = share(plan, task)
    if not job.filters_ready:
        transform_panel(plan, layer.weights, layer.backward, panels.start, own, scratch)
    for block in blocks:
        patches, first, count = patches_of(job.source, job.patches_ready, block, own)
        for panel in panels:
            start = layer.filters + panel * plan.points**2 * plan.filter_step if job.filters_ready else own
            left, filters = Grid(patches, plan.patch_row, 1, plan.patch_step), Grid(start, PANEL, 1, plan.filter_step)
            shape = (count, plan.inputs, panel_width(plan, panel))
            errands = errands_for(plan, job.source.x, job.y, block, panel, patches, start)
            multiply(plan, shape, left, filters, Grid(products, PANEL, 1, plan.product_step), False, errands)
            for index in range(count):
                finish_tile(job, first + index, panel, products + index * PANEL, scratch)


class GradientSums(NamedTuple):
    plan: Plan
    sums: Floats
    """(part, panel, position, input channel, PANEL): the transformed gradient from each part of the tiles."""
    parts: int
    gradient: Weights


@helper
def restore_panel(plan: Plan, sums: Floats, panel: int, gradient: Weights, staging: Floats) -> None:
    """The transpose of `transform_panel`."""
    width = panel_width(plan, panel)
    for first_input in range(0, plan.inputs, LANES):
        for lane in range(0, width, LANES):
            start, run_step, tap, channel = filter_square(gradient, panel * PANEL + lane, first_input)
            source = positions(plan, sums + (first_input * PANEL + lane), plan.filter_step, PANEL)
            target = Grid(staging, 3 * tap, tap, channel)
            transform_filter_gradient(plan.scheme, source, target, min(LANES, plan.inputs - first_input))
            for run in range(9):
                transpose(staging + run * SQUARE, LANES, start + run * run_step, gradient.channels * 9)


class CorrelateJob(NamedTuple):
    """With patches ready, a task sums one panel over all tiles and finishes it. Otherwise it sums one part."""

    source: PatchesJob
    patches_ready: int
    dz: Maps
    result: GradientSums


@kernel(CorrelateJob)
def correlate(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    plan = job.source.plan
    panel_size = plan.points**2 * plan.filter_step
    gradients = scratch + STAGING
    own = gradients + plan.points**2 * plan.product_step
    part, blocks, panels = share(plan, task)
    for block in blocks:
        patches, first, count = patches_of(job.source, job.patches_ready, block, own)
        for panel in panels:
            width = panel_width(plan, panel)
            for index in range(count):
                target = positions(plan, gradients + index * PANEL, plan.product_step, LANES)
                source = window(plan, job.dz, first + index, 0, panel * PANEL)
                transform_output_gradient(plan.scheme, source, target, width // LANES)
            start = own if job.patches_ready else job.result.sums + (part * len(panels) + panel) * panel_size
            left, sums = Grid(patches, 1, plan.patch_row, plan.patch_step), Grid(start, PANEL, 1, plan.filter_step)
            right = Grid(gradients, PANEL, 1, plan.product_step)
            errands = errands_for(plan, job.source.x, job.dz, block, panel, patches, start)
            multiply(plan, (plan.inputs, count, width), left, right, sums, block > blocks.start, errands)
    if job.patches_ready:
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

"""How a Winograd convolution is cut up, and the transform of its input.

Tiles are taken a block at a time and output channels a panel at a time, so that each stage finds the one before in
the cache. The transformed arrays are, with a position for each cell of the scheme's grid:

    patches   (block, position, tile, input channel)     B^T X B
    filters   (panel, position, input channel, PANEL)    G W G^T
    products  (position, tile, PANEL)                    patches @ filters
"""

from typing import Any, NamedTuple

from plainnet.engine.cpu.jit import helper, kernel
from plainnet.engine.cpu.microkernels import Grid, Window, transform
from plainnet.engine.cpu.pointwise_kernels import Maps, pixel
from plainnet.engine.cpu.quantise import quantise, quantise_tiles
from plainnet.engine.cpu.simd import Floats, floats_at
from plainnet.engine.cpu.target import LANES, PANEL, ROWS

transform_input = transform(lambda scheme: scheme.input, Window)

RUN = 128
"""Input channels that share a scale in int16."""
SQUARE = LANES * LANES
SQUARES = 2 * 25 * SQUARE + 36 * PANEL
"""Floats at the start of each thread's scratch, enough for two copies of LANES x LANES filters, or for a tile."""


class Plan(NamedTuple):
    """How one convolution is cut up. Steps and sizes are in floats."""

    scheme: int
    taps: int
    """The side of a filter."""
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
    depth: int
    """The terms of a sum over input channels: those channels, or their pairs."""
    span: int
    """Input channels whose filters are held transformed at once."""
    terms: int
    """Products that are summed by themselves before they join the total."""
    quantised: int
    summing: int
    """Whether this is for the filter gradient, whose sums run over tiles."""
    patch_row: int
    patch_step: int
    filter_step: int
    product_step: int
    staging: int
    """The part of a thread's scratch that the transforms pass through."""
    by_filters: int
    """Whether tasks divide the filters among them and share the patches, or the other way round."""
    streamed: int
    """Whether filters are transformed a span at a time, just before their only use."""
    blocks_per_task: int
    panels_per_task: int
    prefetch_operands: int
    zeros: int
    """The address of a vector of them."""


@helper
def locate(plan: Plan, tile: int) -> tuple[int, int, int]:
    """The image, and the top row and left column of the output, where a tile lies."""
    line, column = divmod(tile, plan.across)
    image, row = divmod(line, plan.down)
    return image, row * plan.side, column * plan.side


@helper
def window(plan: Plan, maps: Maps, tile: int, border: int, channel: int) -> Window:
    image, top, left = locate(plan, tile)
    top = top - border
    left = left - border
    grid = Grid(pixel(maps, image, top, left) + channel, maps.width * maps.channels, maps.channels, LANES)
    return Window(grid, top, left, maps.height, maps.width, floats_at(plan.zeros))


@helper
def positions(plan: Plan, start: Floats, position_step: int, step: int) -> Grid:
    return Grid(start, plan.points * position_step, position_step, step)


@helper
def panel_width(plan: Plan, panel: int) -> int:
    return min(PANEL, plan.outputs - panel * PANEL)


@helper
def share(plan: Plan, task: int) -> tuple[int, range, range]:
    """Which part of the tiles a task has, the blocks in that part, and the task's panels."""
    blocks = -(-plan.tiles // plan.block)
    panels = -(-plan.outputs // PANEL)
    part, group = divmod(task, -(-panels // plan.panels_per_task))
    return (
        part,
        range(part * plan.blocks_per_task, min((part + 1) * plan.blocks_per_task, blocks)),
        range(group * plan.panels_per_task, min((group + 1) * plan.panels_per_task, panels)),
    )


class PatchesJob(NamedTuple):
    plan: Plan
    x: Maps
    patches: Floats


@helper
def transform_patches(plan: Plan, x: Maps, first: int, count: int, patches: Floats, staging: Floats) -> None:
    quantised = plan.quantised and not plan.summing
    floats_step = RUN + LANES
    for index in range(count):
        row = patches + index * plan.patch_row
        for channel in range(0, plan.inputs, RUN):
            channels = min(RUN, plan.inputs - channel)
            start, step = (staging, floats_step) if quantised else (row + channel, plan.patch_step)
            source = window(plan, x, first + index, plan.border, channel)
            vectors = -(-channels // LANES)
            transform_input(plan.scheme, source, positions(plan, start, step, LANES), vectors)
            for position in range(plan.points**2 if quantised else 0):
                run = row + (position * plan.patch_step + channel // RUN * (RUN // 2 + LANES))
                quantise(staging + position * floats_step, LANES, vectors, run, LANES, -(-vectors // 2), True)


@helper
def tiles_in(plan: Plan, block: int) -> int:
    return min(plan.block, plan.tiles - block * plan.block)


@kernel(PatchesJob)
def prepare_patches(jobs: Any, task: int, scratch: Floats) -> None:
    """Transform ROWS patches, for tasks that will all read them."""
    plan = jobs[0].plan
    first = task * ROWS
    block, index = divmod(first, plan.block)
    patches = jobs[0].patches + (block * plan.points**2 * plan.patch_step + index * plan.patch_row)
    transform_patches(plan, jobs[0].x, first, min(ROWS, plan.tiles - first), patches, scratch)


@kernel(PatchesJob)
def quantise_patches(jobs: Any, task: int, scratch: Floats) -> None:
    """One position of one block of prepared patches, for the filter gradient."""
    plan = jobs[0].plan
    tiles = tiles_in(plan, task // plan.points**2)
    quantise_tiles(jobs[0].patches + task * plan.patch_step, plan.patch_row, plan.inputs, tiles)


@helper
def patches_of(source: PatchesJob, block: int, own: Floats, staging: Floats) -> Floats:
    """A block's transformed patches, made in `own` unless tasks share them."""
    plan = source.plan
    tiles = tiles_in(source.plan, block)
    if plan.by_filters:
        return source.patches + block * plan.points**2 * plan.patch_step
    transform_patches(plan, source.x, block * plan.block, tiles, own, staging)
    for position in range(plan.points**2 if plan.quantised and plan.summing else 0):
        quantise_tiles(own + position * plan.patch_step, plan.patch_row, plan.inputs, tiles)
    return own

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
from plainnet.engine.cpu.simd import Floats
from plainnet.engine.cpu.target import LANES, PANEL, ROWS

transform_input = transform(lambda scheme: scheme.input, Window)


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


@helper
def patches_of(source: PatchesJob, ready: int, block: int, scratch: Floats) -> tuple[Floats, int, int]:
    """A block's transformed patches, made in `scratch` unless they are `ready`; its first tile; its tile count."""
    plan, first = source.plan, block * source.plan.block
    count = min(plan.block, plan.tiles - first)
    if ready:
        return source.patches + block * plan.points**2 * plan.patch_step, first, count
    transform_patches(plan, source.x, first, count, scratch)
    return scratch, first, count

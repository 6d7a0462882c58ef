"""How a Winograd convolution is cut up, and the transform of its input.

Tiles are taken a block at a time and output channels a panel at a time, so that each stage finds the one before in
the cache. The transformed arrays are, with a position for each cell of the scheme's grid:

    patches   (block, position, tile, input channel)     B^T X B
    filters   (panel, position, input channel, PANEL)    G W G^T
    products  (position, tile, PANEL)                    patches @ filters
"""

from typing import Any, NamedTuple

from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.microkernels import Grid
from plainnet.kernels.pointwise import Maps, pixel
from plainnet.kernels.quantise import QuantiseJob, over_tiles
from plainnet.kernels.simd import Floats, call, floats_at
from plainnet.kernels.target import LANES, PANEL
from plainnet.kernels.transforms import FromWindow, Window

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
    shares_patches: int
    shares_filters: int
    """Whether they are transformed beforehand for all tasks, or else by the task that needs them."""
    piece_tiles: int
    piece_channels: int
    """How much of the patches is transformed at a time."""
    streamed: int
    """Whether filters are transformed a span at a time, just before their only use."""
    blocks_per_task: int
    panels_per_task: int
    prefetch_operands: int
    zeros: int
    """The address of RUN of them. The rest are the addresses of kernels."""
    prepare_patches: int
    prepare_filters: int
    quantise_across: int
    quantise_lanes: int
    transform_input: int
    transform_filter: int
    transform_output: int
    """For the filter gradient, the last two work the other way round."""
    multiply: int
    multiply_last: int
    """For the last panel, which may be narrower."""


class Place(NamedTuple):
    """Where a tile lies in the output."""

    image: int
    top: int
    left: int


@helper
def locate(plan: Plan, tile: int) -> Place:
    line, column = divmod(tile, plan.across)
    image, row = divmod(line, plan.down)
    return Place(image, row * plan.side, column * plan.side)


@helper
def following(plan: Plan, place: Place) -> Place:
    """The next tile's, without a division."""
    image, top, left = place
    if left + plan.side < plan.across * plan.side:
        return Place(image, top, left + plan.side)
    return Place(image, top + plan.side, 0) if top + plan.side < plan.down * plan.side else Place(image + 1, 0, 0)


@helper
def window(plan: Plan, maps: Maps, place: Place, border: int, channel: int) -> Window:
    top = place.top - border
    left = place.left - border
    grid = Grid(pixel(maps, place.image, top, left) + channel, maps.width * maps.channels, maps.channels, LANES)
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


@helper
def tiles_in(plan: Plan, block: int) -> int:
    return min(plan.block, plan.tiles - block * plan.block)


class PatchesJob(NamedTuple):
    plan: Plan
    x: Maps
    patches: Floats
    first_block: int
    """The one with which `patches` begins."""


@kernel(PatchesJob)
def prepare_patches(jobs: Any, piece: int, scratch: Floats) -> None:
    plan, x, patches, first_block = jobs[0]
    line, band = divmod(piece, -(-plan.inputs // plan.piece_channels))
    block, offset = divmod(line * plan.piece_tiles, plan.block)
    tiles = min(plan.piece_tiles, tiles_in(plan, block) - offset)
    first = band * plan.piece_channels
    stop = min(first + plan.piece_channels, plan.inputs)
    rows = patches + ((block - first_block) * plan.points**2 * plan.patch_step + offset * plan.patch_row)
    by_channels = plan.quantised and not plan.summing
    floats_step = RUN + LANES
    place = locate(plan, line * plan.piece_tiles)
    for index in range(tiles):
        row = rows + index * plan.patch_row
        for channel in range(first, stop, RUN):
            start, step = (scratch, floats_step) if by_channels else (row + channel, plan.patch_step)
            job = FromWindow(window(plan, x, place, plan.border, channel), positions(plan, start, step, LANES))
            vectors = -(-min(RUN, stop - channel) // LANES)
            call(plan.transform_input, job, vectors, scratch)
            if by_channels:
                pairs = Grid(row + channel // RUN * (RUN // 2 + LANES), LANES, 0, plan.patch_step)
                runs = QuantiseJob(Grid(scratch, LANES, 0, floats_step), pairs, vectors, -(-vectors // 2), 1)
                call(plan.quantise_across, runs, plan.points**2, scratch)
        place = following(plan, place)
    if plan.quantised and plan.summing:
        runs = over_tiles(rows + first, plan.patch_row, plan.patch_step, stop - first, tiles)
        call(plan.quantise_lanes, runs, plan.points**2, scratch)


@helper
def patches_of(source: PatchesJob, block: int, own: Floats, scratch: Floats) -> Floats:
    """A block's transformed patches, made in `own` unless tasks share them."""
    plan = source.plan
    if plan.shares_patches:
        return source.patches + block * plan.points**2 * plan.patch_step
    bands = -(-plan.inputs // plan.piece_channels)
    for piece in range(block * bands, (block + 1) * bands):
        call(plan.prepare_patches, PatchesJob(plan, source.x, own, block), piece, scratch)
    return own

"""The end of a convolution's tiles: each is transformed back, and finished or measured while it is in the cache."""

from typing import Any, NamedTuple

from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.microkernels import Grid, prefetch
from plainnet.kernels.norm import MOMENTS
from plainnet.kernels.pointwise import Epilogue, Maps, activate, norm_of, pixel, select
from plainnet.kernels.simd import Floats, Vector, call, is_given, load, multiply_add, splat, store
from plainnet.kernels.target import LANES, PANEL
from plainnet.kernels.tiles import Plan, following, locate, panel_width, positions, tiles_in
from plainnet.kernels.transforms import FromGrid


class Output(NamedTuple):
    y: Maps
    first_channel: int
    """Where this group's channels begin."""
    epilogue: Epilogue
    moments: Floats
    """If given, `y` gets no epilogue, and is measured: (blocks, MOMENTS, channels), as `norm` takes them."""


class FinishJob(NamedTuple):
    plan: Plan
    products: Floats
    panel: int
    output: Output


@helper
def store_pixel(y: Grid, row: int, column: int, value: Vector) -> None:
    """`y.step` leads to a tile that comes soon."""
    target = y.start + (row * y.row + column * y.column)
    store(target, value)
    prefetch(target + y.step)


@helper
def store_finished(epilogue: Epilogue, channel: int, z: Grid, y: Grid, rows: int, columns: int) -> None:
    norm = norm_of(epilogue, channel)
    for row in range(rows):
        for column in range(columns):
            source = z.start + (row * z.row + column * PANEL) * epilogue.window
            best, _, _ = select(norm, epilogue.window, source, z.row, PANEL)
            store_pixel(y, row, column, activate(epilogue.activation, best))


@helper
def store_measured(moments: Floats, is_first: bool, z: Grid, y: Grid, rows: int, columns: int) -> None:
    """Sums are of the differences from the block's first pixel, so that a large mean cannot cancel the variance."""
    origin = load(z.start if is_first else moments)
    total = splat(0)
    squares = splat(0)
    for row in range(rows):
        for column in range(columns):
            value = load(z.start + (row * z.row + column * PANEL))
            store_pixel(y, row, column, value)
            total = total + (value - origin)
            squares = multiply_add(value - origin, value - origin, squares)
    store(moments, origin)
    place = moments
    for part in (splat(rows * columns), total, squares):
        place = place + y.column
        store(place, part if is_first else part + load(place))


@kernel(FinishJob)
def finish_tiles(jobs: Any, block: int, scratch: Floats) -> None:
    plan, products, panel, (y, first_channel, epilogue, moments) = jobs[0]
    width = panel_width(plan, panel)
    halved = epilogue.window - 1
    place = locate(plan, block * plan.block)
    for index in range(tiles_in(plan, block)):
        source = positions(plan, products + index * PANEL, plan.product_step, LANES)
        call(
            plan.transform_output,
            FromGrid(source, Grid(scratch, plan.side * PANEL, PANEL, LANES)),
            width // LANES,
            scratch,
        )
        top = place.top >> halved
        left = place.left >> halved
        rows = min(plan.side >> halved, y.height - top)
        columns = min(plan.side >> halved, y.width - left)
        for lane in range(0, width, LANES):
            channel = first_channel + panel * PANEL + lane
            tile = Grid(scratch + lane, plan.side * PANEL, PANEL, 0)
            target = Grid(
                pixel(y, place.image, top, left) + channel, y.width * y.channels, y.channels, 2 * columns * y.channels
            )
            if is_given(moments):
                store_measured(
                    moments + (block * MOMENTS * y.channels + channel), index == 0, tile, target, rows, columns
                )
            else:
                store_finished(epilogue, channel, tile, target, rows, columns)
        place = following(plan, place)

"""The matrix products between the transforms, and the prefetching that they have time for."""

from typing import NamedTuple

from plainnet.engine.cpu.jit import helper
from plainnet.engine.cpu.microkernels import Grid, multiply_tile, prefetch
from plainnet.engine.cpu.pointwise_kernels import Maps
from plainnet.engine.cpu.simd import Floats
from plainnet.engine.cpu.target import LANES, PANEL, ROWS
from plainnet.engine.cpu.tiles import Plan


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

"""The matrix products between the transforms, and the prefetching that they have time for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from plainnet.kernels.constants import LINE
from plainnet.kernels.jit import helper, specialised
from plainnet.kernels.microkernels import Grid, multiply_tile, prefetch
from plainnet.kernels.simd import Floats
from plainnet.kernels.target import LANES, PANEL, ROWS, TERMS_PER_PREFETCH


class Prefetch(NamedTuple):
    """Memory that will be needed soon: a piece of it in each of the first `turns` turns of the register tile."""

    start: Floats
    length: int
    """Of a piece."""
    step: int
    """From one piece to the next."""
    turns: int


class Shape(NamedTuple):
    """Of `positions` matrix products, whose left is (rows, depth). Depth is in floats, or in pairs of int16."""

    positions: int
    rows: int
    depth: int
    terms: int
    """The length of the runs that are summed by themselves. In int16, scales follow each run."""


class ProductJob(NamedTuple):
    """out = left @ right at every position, or += with `add`. Each `step` is a position's.

    Memory would be idle here and the transforms would wait for it, so this also fetches what comes next.
    """

    shape: Shape
    left: Grid
    right: Grid
    out: Grid
    add: int
    later_left: Prefetch
    later_right: Prefetch
    later_source: Prefetch
    later_target: Prefetch


@helper
def spread(shape: Shape, start: Floats, length: int) -> Prefetch:
    """One stretch of memory, over all turns."""
    turns = shape.positions * -(-shape.rows // ROWS) * -(-shape.depth // shape.terms)
    step = length // turns
    return Prefetch(start, step, step, turns if length else 0)


@helper
def stream(later: Prefetch, turn: int, pace: int, idle: Floats) -> tuple[Floats, int]:
    return (later.start + turn * later.step, pace) if turn < later.turns else (idle, 0)


@specialised(ProductJob)
def multiply(quantised: int, transposed: int, vectors: int) -> Callable[..., None]:
    def products(jobs: Any, task: int, scratch: Floats) -> None:
        (positions, rows, depth, run), left, right, out, add, later_left, later_right, source, target = jobs[0]
        stride = left.column if transposed else left.row
        fetches = -(-min(run, depth) // TERMS_PER_PREFETCH)
        left_pace = -(-later_left.length // fetches)
        right_pace = -(-later_right.length // fetches)
        tiles = -(-rows // ROWS)
        height, taller = divmod(rows, tiles)  # a last tile of one row would take as long as one of four
        turn = 0
        for position in range(positions):
            run_left = left.start + position * left.step
            run_right = right.start + position * right.step
            for first in range(0, depth, run):
                terms = min(run, depth - first)
                row = 0
                for tile in range(tiles):
                    for line in range(turn * source.step, (turn + 1) * source.step, LINE):  # a few, so all at once
                        prefetch(source.start + line)
                    for line in range(turn * target.step, (turn + 1) * target.step, LINE):
                        prefetch(target.start + line)
                    ahead = (
                        stream(later_left, turn, left_pace, run_right),
                        stream(later_right, turn, right_pace, run_right),
                    )
                    own = height + (tile < taller)
                    start = run_left + row * left.row
                    sums = out.start + (position * out.step + row * PANEL)
                    adds = add + first > 0
                    multiply_tile(
                        quantised, transposed, vectors, own, terms, start, stride, run_right, sums, adds, ahead
                    )
                    row += own
                    turn += 1
                run_left = run_left + (terms * left.column + quantised * LANES)
                run_right = run_right + (terms + quantised) * PANEL

    return products

"""The matrix products between the transforms, and the prefetching that they have time for."""

from typing import NamedTuple

from plainnet.engine.cpu.jit import helper
from plainnet.engine.cpu.microkernels import Grid, multiply_floats, multiply_pairs
from plainnet.engine.cpu.simd import Floats
from plainnet.engine.cpu.target import LANES, PANEL, ROWS


class Prefetch(NamedTuple):
    """Memory that will be needed soon. In each of the first `turns` turns, every term fetches one line of it."""

    start: Floats
    pace: int
    """From one term to the next."""
    step: int
    """From one turn to the next."""
    turns: int


class Product(NamedTuple):
    """`positions` matrix products of (rows, depth) by (depth, width). Depth is in floats, or in pairs of int16."""

    positions: int
    rows: int
    depth: int
    width: int
    terms: int
    """The length of the runs that are summed by themselves. In int16, scales follow each run."""
    quantised: int


@helper
def turns_of(product: Product) -> int:
    return product.positions * -(-product.rows // ROWS) * -(-product.depth // product.terms)


@helper
def spread(product: Product, start: Floats, length: int) -> Prefetch:
    """One stretch of memory, over all turns."""
    turns = turns_of(product)
    step = length // turns
    return Prefetch(start, -(-step // min(product.terms, product.depth)), step, turns if length else 0)


@helper
def stream(prefetch: Prefetch, turn: int, idle: Floats) -> tuple[Floats, int]:
    return (prefetch.start + turn * prefetch.step, prefetch.pace) if turn < prefetch.turns else (idle, 0)


@helper
def multiply(product: Product, left: Grid, right: Grid, out: Grid, add: bool, prefetches: tuple[Prefetch, ...]) -> None:
    """out = left @ right at every position. Each `step` is a position's.

    Memory would be idle here and the transforms would wait for it, so each turn of the register tile also fetches a
    piece of each prefetch.
    """
    turn = 0
    gap = product.quantised
    for position in range(product.positions):
        run_left = left.start + position * left.step
        run_right = right.start + position * right.step
        for first in range(0, product.depth, product.terms):
            terms = min(product.terms, product.depth - first)
            for row in range(0, product.rows, ROWS):
                ahead = (
                    stream(prefetches[0], turn, run_right),
                    stream(prefetches[1], turn, run_right),
                    stream(prefetches[2], turn, run_right),
                    stream(prefetches[3], turn, run_right),
                )
                turn += 1
                rows = min(ROWS, product.rows - row)
                vectors = product.width // LANES
                source = run_left + row * left.row
                target = out.start + (position * out.step + row * PANEL)
                adds = add or first > 0
                if product.quantised:
                    multiply_pairs(rows, vectors, terms, source, left.row, left.column, run_right, target, adds, ahead)
                else:
                    multiply_floats(rows, vectors, terms, source, left.row, left.column, run_right, target, adds, ahead)
            run_left = run_left + (terms * left.column + gap * LANES)
            run_right = run_right + (terms + gap) * PANEL

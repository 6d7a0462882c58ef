"""The arithmetic of `fast`: float32 vectors as int16, with no calibration and no overflow.

Each run of terms that a matrix product will sum is scaled to a Euclidean length of LENGTH and rounded. By the
Cauchy-Schwarz inequality no partial sum of two such runs passes (LENGTH + rounding)^2, which is below 2^31.

Two int16 share the place of one float: term i and term i + half. A vector of scales follows the last pair.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from plainnet.kernels.jit import helper, specialised
from plainnet.kernels.microkernels import Grid
from plainnet.kernels.simd import (
    Floats,
    Vector,
    all_between,
    load,
    multiply_add,
    pair,
    splat,
    square_root,
    store,
    sum_across,
    where_above,
)
from plainnet.kernels.target import LANES

LENGTH = 32_000
FEWEST_QUANTISED_TERMS = 32
_ROUNDER = 1.5 * 2**23  # adding this leaves a float's nearest integer in its lowest bits
# Sums of squares that have neither vanished nor overflowed.
_LEAST_SAFE = 1e-30
_MOST_SAFE = 1e30
_BOOST = 2.0**90  # brings any other finite run within those


@helper
def pairs_in(terms: int) -> int:
    """For a run of channels, which pair up as whole vectors."""
    return -(-terms // (2 * LANES)) * LANES


@helper
def sum_of_squares(source: Floats, step: int, count: int, across: bool) -> Vector:
    even = splat(0)
    odd = splat(0)
    for index in range(count):
        value = load(source + index * step)
        even, odd = odd, multiply_add(value, value, even)
    return sum_across(even + odd) if across else even + odd


@helper
def quantise_run(
    source: Floats, step: int, count: int, target: Floats, pair_step: int, half: int, across: bool
) -> None:
    """`count` vectors become `half` vectors of pairs and one of scales. It can work in place, and spoils `source`.

    Each lane is a run of its own, or with `across` all lanes make one run.
    """
    squares = sum_of_squares(source, step, count, across)
    unit = splat(1 / LENGTH)
    one = splat(1)
    if not all_between(squares, splat(_LEAST_SAFE), splat(_MOST_SAFE)):
        boost = where_above(squares, splat(_LEAST_SAFE), one, splat(_BOOST))
        boost = where_above(squares, splat(_MOST_SAFE), splat(1 / _BOOST), boost)
        for index in range(count):
            store(source + index * step, load(source + index * step) * boost)
        squares = sum_of_squares(source, step, count, across)
        is_empty = where_above(squares, splat(0), splat(0), one)
        unit = (unit / boost + (squares - squares)) * (one - is_empty)  # an infinity leaves NaN here, as a NaN does
        squares = squares + is_empty
    length = square_root(squares)
    rounder = splat(_ROUNDER)
    factor = splat(LENGTH) / length
    for index in range(half):
        first = multiply_add(load(source + index * step), factor, rounder)
        second = rounder
        if index + half < count:
            second = multiply_add(load(source + (index + half) * step), factor, rounder)
        store(target + index * pair_step, pair(first, second))
    store(target + half * pair_step, length * unit)


class QuantiseJob(NamedTuple):
    """Each Grid has a row for each term, a column for each vector of runs, and a step for each position."""

    source: Grid
    target: Grid
    terms: int
    pairs: int
    vectors: int


@specialised(QuantiseJob)
def quantise(across: int) -> Callable[..., None]:
    def runs(jobs: Any, positions: int, scratch: Floats) -> None:
        source, target, terms, pairs, vectors = jobs[0]
        for position in range(positions):
            for vector in range(vectors):
                floats = source.start + (position * source.step + vector * source.column)
                paired = target.start + (position * target.step + vector * target.column)
                quantise_run(floats, source.row, terms, paired, target.row, pairs, across > 0)

    return runs


@helper
def over_tiles(start: Floats, row: int, step: int, width: int, tiles: int) -> QuantiseJob:
    """In place, for sums that run over tiles: each of `width` channels is a run."""
    grid = Grid(start, row, LANES, step)
    return QuantiseJob(grid, grid, tiles, -(-tiles // 2), -(-width // LANES))

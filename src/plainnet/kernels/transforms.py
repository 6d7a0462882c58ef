"""Kernels for target = M source M^T, where M is one of a scheme's matrices. Their `task` is the number of grids."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from plainnet.kernels import simd
from plainnet.kernels.jit import numba_type, specialised
from plainnet.kernels.microkernels import Grid, advance, emit_prefetch, opaque, rolled_loop
from plainnet.kernels.schemes import SCHEMES, Scheme
from plainnet.kernels.simd import INT64, VECTOR, Floats, instruction
from plainnet.kernels.target import LANES

INPUT, OUTPUT_GRADIENT, OUTPUT, FILTER, FILTER_GRADIENT = range(5)


class Window(NamedTuple):
    """A Grid whose corner is at (top, left) of a map. Outside that map it reads `zeros`, as many as it has steps."""

    grid: Grid
    top: int
    left: int
    height: int
    width: int
    zeros: Floats


class FromGrid(NamedTuple):
    source: Grid
    target: Grid


class FromWindow(NamedTuple):
    source: Window
    target: Grid


def _matrix(scheme: Scheme, kind: int) -> np.ndarray:
    return (scheme.input, scheme.output.T, scheme.output, scheme.filter, scheme.filter.T)[kind]


def _weighted_sum(builder: Any, weights: np.ndarray, values: list[Any], keep_zeros: bool = False) -> Any:
    total = None
    terms = np.flatnonzero((weights != 0) | keep_zeros)
    for index in sorted(terms, key=lambda index: weights[index] != 1):  # a 1 needs no product
        weight = VECTOR([float(weights[index])] * LANES)
        value = values[index]
        total = builder.fmul(weight, value) if total is None else simd.emit_multiply_add(builder, weight, value, total)
    return total


def _mirrored_pairs(matrix: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows that differ only in signs, as those of the points p and -p do."""
    return [(i, j) for i, j in combinations(range(len(matrix)), 2) if np.array_equal(abs(matrix[i]), abs(matrix[j]))]


def _apply(builder: Any, matrix: np.ndarray, values: Sequence[Any], keep_zeros: bool) -> list[Any]:
    """matrix @ values. Mirrored rows and columns share their even and odd parts, which halves the work."""
    matrix = matrix.astype(float).round(12)
    values = list(values)
    for i, j in _mirrored_pairs(matrix.T):
        values[i], values[j] = builder.fadd(values[i], values[j]), builder.fsub(values[i], values[j])
        matrix[:, i], matrix[:, j] = (matrix[:, i] + matrix[:, j]) / 2, (matrix[:, i] - matrix[:, j]) / 2
    results = {}
    for i, j in _mirrored_pairs(matrix):
        even, odd = (_weighted_sum(builder, (matrix[i] + sign * matrix[j]) / 2, values) for sign in (1, -1))
        results[i] = builder.fadd(even, odd)
        results[j] = builder.fsub(even, odd)
    return [results.get(i) or _weighted_sum(builder, row, values, keep_zeros) for i, row in enumerate(matrix)]


def _cells(builder: Any, grid: Any, nth: Any, side: int, by_column: bool) -> Iterator[Iterator[Any]]:
    """The addresses in the nth grid, a row or a column at a time, each worked out just when it is needed."""
    start, row, column, step = cgutils.unpack_tuple(builder, grid)

    def walk(pointer: Any, stride: Any) -> Iterator[Any]:
        for _ in range(side):
            yield (pointer := opaque(builder, pointer))
            pointer = builder.gep(pointer, [stride])

    outer, inner = (column, row) if by_column else (row, column)
    return (walk(first, inner) for first in walk(advance(builder, start, nth, step), outer))


def _sandwich(builder: Any, scheme: Scheme, kind: int, columns: Any, target: Any, nth: Any) -> None:
    """`columns` are the addresses of the source."""
    matrix = _matrix(scheme, kind)
    keep_zeros = scheme.built_in_padding > 0  # a NaN times the padding is still a NaN
    halves = [
        _apply(builder, matrix, [simd.emit_load(builder, cell) for cell in cells], keep_zeros) for cells in columns
    ]
    for row, cells in zip(zip(*halves, strict=True), _cells(builder, target, nth, len(matrix), False), strict=True):
        for value, cell in zip(_apply(builder, matrix, row, keep_zeros), cells, strict=True):
            simd.emit_store(builder, cell, value)


@instruction(types.void, int, int, numba_type(FromGrid), types.int64)
def _from_grid(builder: Any, kind: int, scheme: int, job: Any, count: Any) -> None:
    source, target = cgutils.unpack_tuple(builder, job)
    side = _matrix(SCHEMES[scheme], kind).shape[1]
    with rolled_loop(builder, count) as nth:
        _sandwich(builder, SCHEMES[scheme], kind, _cells(builder, source, nth, side, by_column=True), target, nth)


@instruction(types.void, int, int, numba_type(FromWindow), types.int64)
def _from_window(builder: Any, kind: int, scheme: int, job: Any, count: Any) -> None:
    source, target = cgutils.unpack_tuple(builder, job)
    grid, top, left, height, width, zeros = cgutils.unpack_tuple(builder, source)
    side = _matrix(SCHEMES[scheme], kind).shape[1]

    def within(start: Any, size: Any) -> list[Any]:  # unsigned, so a negative place is outside too
        return [builder.icmp_unsigned("<", builder.add(start, INT64(i)), size) for i in range(side)]

    rows = within(top, height)
    starts = [
        [
            opaque(builder, builder.select(builder.and_(has_row, has_column), cell, zeros))
            for cell, has_row in zip(cells, rows, strict=True)
        ]
        for cells, has_column in zip(_cells(builder, grid, INT64(0), side, True), within(left, width), strict=True)
    ]
    tile_side = len(SCHEMES[scheme].output)
    to_next_tile = builder.mul(builder.extract_value(grid, 2), INT64(tile_side))

    def cells_of(column: int, offset: Any) -> Iterator[Any]:
        for start in starts[column]:
            yield (cell := builder.gep(start, [offset]))
            if column >= side - tile_side:  # the next tile's other columns are in this one
                emit_prefetch(builder, builder.gep(cell, [to_next_tile]))

    with rolled_loop(builder, count) as nth:
        offset = opaque(builder, builder.mul(nth, builder.extract_value(grid, 3)))
        columns = (cells_of(column, offset) for column in range(side))
        _sandwich(builder, SCHEMES[scheme], kind, columns, target, nth)


@specialised(FromGrid)
def transform_grids(kind: int, scheme: int) -> Callable[..., None]:
    def transform(jobs: Any, count: int, scratch: Floats) -> None:
        _from_grid(kind, scheme, jobs[0], count)

    return transform


@specialised(FromWindow)
def transform_windows(kind: int, scheme: int) -> Callable[..., None]:
    def transform(jobs: Any, count: int, scratch: Floats) -> None:
        _from_window(kind, scheme, jobs[0], count)

    return transform

"""The innermost loops, written out as LLVM so that they stay in registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from plainnet.engine.cpu import simd
from plainnet.engine.cpu.jit import numba_type
from plainnet.engine.cpu.schemes import SCHEMES, Scheme
from plainnet.engine.cpu.simd import INT32, INT64, VECTOR, Floats, floats_type, instruction
from plainnet.engine.cpu.target import CACHE_LINE, LANES, PANEL, ROWS, VECTORS


class Grid(NamedTuple):
    """A series of grids: cell (i, j) of the nth is at i * row + j * column + n * step."""

    start: Floats
    row: int
    column: int
    step: int


class Window(NamedTuple):
    """A Grid whose corner is at (top, left) of a map, and which reads from `zeros` outside that map."""

    grid: Grid
    top: int
    left: int
    height: int
    width: int
    zeros: Floats


def _cases(builder: Any, value: Any, cases: Sequence[int]) -> Iterator[int]:
    """A switch on `value`: what the caller emits for each case runs when `value` equals it."""
    done = builder.append_basic_block()
    switch = builder.switch(value, done)
    for case in cases:
        branch = builder.append_basic_block()
        switch.add_case(INT64(case), branch)
        builder.position_at_end(branch)
        yield case
        builder.branch(done)
    builder.position_at_end(done)


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop of at least one turn that LLVM leaves rolled. Unrolled, these bodies run out of registers."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INT64)
    index.add_incoming(INT64(0), before)
    yield index
    following = builder.add(index, INT64(1))
    index.add_incoming(following, builder.block)
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = builder.module.add_metadata([f"loop {len(builder.module.metadata)}"])
    loop.operands = (loop, hint)  # LLVM knows a loop's metadata by this reference to itself
    builder.cbranch(builder.icmp_signed("<", following, count), body, after).set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def _advance(builder: Any, pointer: Any, count: Any, step: Any) -> Any:
    return builder.gep(pointer, [builder.mul(INT64(count) if isinstance(count, int) else count, step)])


def _weighted_sum(builder: Any, weights: np.ndarray, values: list[Any], keep_zeros: bool = False) -> Any:
    total, terms = None, np.flatnonzero((weights != 0) | keep_zeros)
    for index in sorted(terms, key=lambda index: weights[index] != 1):  # a 1 needs no product
        weight, value = VECTOR([float(weights[index])] * LANES), values[index]
        total = builder.fmul(weight, value) if total is None else simd.emit_multiply_add(builder, weight, value, total)
    return total


def _mirrored_pairs(matrix: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows that differ only in signs, as those of the points p and -p do."""
    return [(i, j) for i, j in combinations(range(len(matrix)), 2) if np.array_equal(abs(matrix[i]), abs(matrix[j]))]


def _apply(builder: Any, matrix: np.ndarray, values: Sequence[Any], keep_zeros: bool) -> list[Any]:
    """matrix @ values. Mirrored rows and columns share their even and odd parts, which halves the work."""
    matrix, values = matrix.astype(float).round(12), list(values)
    for i, j in _mirrored_pairs(matrix.T):
        values[i], values[j] = builder.fadd(values[i], values[j]), builder.fsub(values[i], values[j])
        matrix[:, i], matrix[:, j] = (matrix[:, i] + matrix[:, j]) / 2, (matrix[:, i] - matrix[:, j]) / 2
    results = {}
    for i, j in _mirrored_pairs(matrix):
        even, odd = (_weighted_sum(builder, (matrix[i] + sign * matrix[j]) / 2, values) for sign in (1, -1))
        results[i], results[j] = builder.fadd(even, odd), builder.fsub(even, odd)
    return [results.get(i) or _weighted_sum(builder, row, values, keep_zeros) for i, row in enumerate(matrix)]


def _grid_cell(builder: Any, grid: Any, i: int, j: int, nth: Any) -> Any:
    start, row, column, step = cgutils.unpack_tuple(builder, grid)
    return _advance(builder, _advance(builder, _advance(builder, start, i, row), j, column), nth, step)


def _window_cell(builder: Any, window: Any, i: int, j: int, nth: Any) -> Any:
    grid, top, left, height, width, zeros = cgutils.unpack_tuple(builder, window)
    inside = builder.and_(  # unsigned, so a negative position is outside too
        builder.icmp_unsigned("<", builder.add(top, INT64(i)), height),
        builder.icmp_unsigned("<", builder.add(left, INT64(j)), width),
    )
    first = builder.select(inside, _grid_cell(builder, grid, i, j, INT64(0)), zeros)
    return _advance(builder, first, nth, INT64(LANES))


def transform(matrix_of: Callable[[Scheme], np.ndarray], source_type: type) -> Any:
    """The instruction `(scheme, source, target, count)`: target = M source M^T for `count` grids."""
    source_cell = _window_cell if source_type is Window else _grid_cell

    @instruction(types.void, types.int64, numba_type(source_type), numba_type(Grid), types.int64)
    def sandwich(builder: Any, scheme: Any, source: Any, target: Any, count: Any) -> None:
        for index in _cases(builder, scheme, range(len(SCHEMES))):
            matrix = matrix_of(SCHEMES[index])
            keep_zeros = SCHEMES[index].built_in_padding > 0  # a NaN times the padding is still a NaN
            side = range(matrix.shape[1])
            with _rolled_loop(builder, count) as nth:
                columns = []
                for j in side:
                    column = [simd.emit_load(builder, source_cell(builder, source, i, j, nth)) for i in side]
                    columns.append(_apply(builder, matrix, column, keep_zeros))
                for i, row in enumerate(zip(*columns, strict=True)):
                    for j, value in enumerate(_apply(builder, matrix, row, keep_zeros)):
                        simd.emit_store(builder, _grid_cell(builder, target, i, j, nth), value)

    return sandwich


@instruction(
    types.void, *[types.int64] * 3, floats_type, types.int64, types.int64, floats_type, floats_type, types.boolean
)
def multiply_tile(builder: Any, *arguments: Any) -> None:
    """out = left @ right (or += with `add`), for at most ROWS rows and VECTORS vectors.

    The rows of `right` and `out` are PANEL floats apart.
    """
    rows, vectors, depth, left, row_step, column_step, right, out, add = arguments
    for row_count in _cases(builder, rows, range(1, ROWS + 1)):
        for vector_count in _cases(builder, vectors, range(1, VECTORS + 1)):
            cells = list(product(range(row_count), range(vector_count)))
            sums = {cell: cgutils.alloca_once_value(builder, VECTOR(None)) for cell in cells}
            with _rolled_loop(builder, depth) as term:
                line = _advance(builder, right, term, INT64(PANEL))
                factors = [simd.emit_load(builder, builder.gep(line, [INT64(v * LANES)])) for v in range(vector_count)]
                column = _advance(builder, left, term, column_step)
                for row in range(row_count):
                    scalar = simd.emit_splat(builder, builder.load(_advance(builder, column, row, row_step)))
                    for v, factor in enumerate(factors):
                        total = simd.emit_multiply_add(builder, scalar, factor, builder.load(sums[row, v]))
                        builder.store(total, sums[row, v])
            targets = {(row, v): builder.gep(out, [INT64(row * PANEL + v * LANES)]) for row, v in cells}
            with builder.if_then(add):  # added last, since short sums round less than one long one
                for cell in cells:
                    earlier = simd.emit_load(builder, targets[cell])
                    builder.store(builder.fadd(earlier, builder.load(sums[cell])), sums[cell])
            for cell in cells:
                simd.emit_store(builder, targets[cell], builder.load(sums[cell]))


@instruction(types.void, floats_type, types.int64, floats_type, types.int64)
def transpose(builder: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> None:
    """Transpose a square of LANES x LANES floats, by interleaving its halves log2(LANES) times."""
    half = LANES // 2
    rows = [simd.emit_load(builder, _advance(builder, source, i, source_row)) for i in range(LANES)]
    weaves = [[first + lane // 2 + LANES * (lane % 2) for lane in range(LANES)] for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [simd.emit_shuffle(builder, rows[i], rows[i + half], weave) for i in range(half) for weave in weaves]
    for i, row in enumerate(rows):
        simd.emit_store(builder, _advance(builder, target, i, target_row), row)


@instruction(types.void, floats_type, types.int64)
def prefetch(builder: Any, start: Any, length: Any) -> None:
    """Ask for `length` floats in the second-level cache. Any address is safe."""
    read, second_level, data = INT32(0), INT32(2), INT32(1)
    lines = builder.udiv(builder.add(length, INT64(CACHE_LINE - 1)), INT64(CACHE_LINE))
    with builder.if_then(builder.icmp_signed(">", length, INT64(0))), _rolled_loop(builder, lines) as line:
        address = builder.bitcast(_advance(builder, start, line, INT64(CACHE_LINE)), cgutils.voidptr_t)
        simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data)

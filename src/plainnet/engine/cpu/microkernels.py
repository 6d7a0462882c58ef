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
from plainnet.engine.cpu.simd import INT32, INT64, INTEGERS, VECTOR, Floats, floats_type, instruction
from plainnet.engine.cpu.target import INT16_PRODUCT, LANES, PANEL, ROWS, STRIP, VECTORS

STREAMS = 4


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
    before = builder.block
    body = builder.append_basic_block()
    after = builder.append_basic_block()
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


def _opaque(builder: Any, value: Any) -> Any:
    """Hides a value from LLVM, which would work out every cell's address before the loop and spill them all."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def _cells(builder: Any, grid: Any, nth: Any, side: int, by_column: bool) -> Iterator[Iterator[Any]]:
    """The addresses in the nth grid, a row or a column at a time, each worked out just when it is needed."""
    start, row, column, step = cgutils.unpack_tuple(builder, grid)

    def walk(pointer: Any, stride: Any) -> Iterator[Any]:
        for _ in range(side):
            yield (pointer := _opaque(builder, pointer))
            pointer = builder.gep(pointer, [stride])

    outer, inner = (column, row) if by_column else (row, column)
    return (walk(first, inner) for first in walk(_advance(builder, start, nth, step), outer))


def _within(builder: Any, start: Any, size: Any, side: int, spacing: int) -> Any:
    """A mask in which bit i * spacing says whether start + i lies in 0 .. size - 1."""
    mask = INT64(0)
    for i in range(side):  # unsigned, so a negative position is outside too
        is_inside = builder.icmp_unsigned("<", builder.add(start, INT64(i)), size)
        mask = builder.or_(mask, builder.shl(builder.zext(is_inside, INT64), INT64(i * spacing)))
    return mask


def transform(matrix_of: Callable[[Scheme], np.ndarray], source_type: type) -> Any:
    """The instruction `(scheme, source, target, count)`: target = M source M^T for `count` grids."""

    @instruction(types.void, types.int64, numba_type(source_type), numba_type(Grid), types.int64)
    def sandwich(builder: Any, scheme: Any, source: Any, target: Any, count: Any) -> None:
        if is_window := source_type is Window:
            source, top, left, height, width, zeros = cgutils.unpack_tuple(builder, source)
        for index in _cases(builder, scheme, range(len(SCHEMES))):
            matrix = matrix_of(SCHEMES[index])
            keep_zeros = SCHEMES[index].built_in_padding > 0  # a NaN times the padding is still a NaN
            target_side, side = matrix.shape
            if is_window:  # a bit for each cell
                inside = builder.mul(_within(builder, top, height, side, 1), _within(builder, left, width, side, side))
            with _rolled_loop(builder, count) as nth:
                columns = []
                for j, pointers in enumerate(_cells(builder, source, nth, side, by_column=True)):
                    if is_window:
                        bits = builder.lshr(_opaque(builder, inside), INT64(j * side))
                        pointers = _or_zeros(builder, pointers, bits, zeros)
                    columns.append(_apply(builder, matrix, [simd.emit_load(builder, p) for p in pointers], keep_zeros))
                rows = zip(zip(*columns, strict=True), _cells(builder, target, nth, target_side, False), strict=True)
                for row, pointers in rows:
                    for value, pointer in zip(_apply(builder, matrix, row, keep_zeros), pointers, strict=True):
                        simd.emit_store(builder, pointer, value)

    return sandwich


def _or_zeros(builder: Any, pointers: Iterator[Any], bits: Any, zeros: Any) -> Iterator[Any]:
    for i, pointer in enumerate(pointers):
        yield builder.select(builder.icmp_unsigned("!=", builder.and_(bits, INT64(1 << i)), INT64(0)), pointer, zeros)


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    """Ask for a line in the second-level cache. Any address is safe."""
    read = INT32(0)
    second_level = INT32(2)
    data = INT32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data)


prefetch = instruction(types.void, floats_type)(_emit_prefetch)


def _register_tile(quantised: bool) -> Any:
    """The instruction out = left @ right (or += with `add`), for at most ROWS rows and VECTORS vectors.

    The rows of `right` and `out` are PANEL floats apart. If `quantised`, each term of `left` and `right` is a pair of
    int16, and the place after the last term holds the scales. Each term also prefetches a line of each of
    `streams`, given as a start and a pace: asked for in bursts, lines would queue and stall the products.
    """
    multiply_add, kind = (simd.emit_pair_multiply_add, INTEGERS) if quantised else (simd.emit_multiply_add, VECTOR)
    whole = types.int64
    floats = floats_type

    ahead = types.UniTuple(types.Tuple((floats, whole)), STREAMS)

    @instruction(types.void, whole, whole, whole, floats, whole, whole, floats, floats, types.boolean, ahead)
    def multiply_tile(builder: Any, *arguments: Any) -> None:
        rows, vectors, depth, left, row_step, column_step, right, out, add, streams = arguments

        def from_right(term: Any, vector: int) -> Any:
            line = _advance(builder, right, term, INT64(PANEL))
            return simd.emit_load(builder, builder.gep(line, [INT64(vector * LANES)]))

        def from_left(term: Any, row: int) -> Any:
            column = _advance(builder, left, term, column_step)
            return simd.emit_splat(builder, builder.load(_advance(builder, column, row, row_step)))

        def store(sums: dict[tuple[int, int], Any], adds: bool) -> None:
            for (row, v), place in sums.items():
                total = builder.load(place)
                target = builder.gep(out, [INT64(row * PANEL + v * LANES)])
                if quantised:
                    total = builder.fmul(builder.sitofp(total, VECTOR), from_right(depth, v))
                    total = builder.fmul(total, from_left(depth, row), flags=["contract"])
                if adds:  # last, since short sums round less than one long one
                    total = builder.fadd(total, simd.emit_load(builder, target), flags=["contract"])
                simd.emit_store(builder, target, total)

        for row_count in _cases(builder, rows, range(1, ROWS + 1) if INT16_PRODUCT or not quantised else ()):
            for vector_count in _cases(builder, vectors, range(1, VECTORS + 1)):
                cells = product(range(row_count), range(vector_count))
                sums = {cell: cgutils.alloca_once_value(builder, kind(None)) for cell in cells}
                with _rolled_loop(builder, depth) as term:
                    for stream in cgutils.unpack_tuple(builder, streams):
                        start, pace = cgutils.unpack_tuple(builder, stream)
                        _emit_prefetch(builder, _advance(builder, start, term, pace))
                    factors = [from_right(term, v) for v in range(vector_count)]
                    for row in range(row_count):
                        scalar = from_left(term, row)
                        for v, factor in enumerate(factors):
                            builder.store(
                                multiply_add(builder, scalar, factor, builder.load(sums[row, v])), sums[row, v]
                            )
                with builder.if_else(add) as branches:
                    for branch, adds in zip(branches, (True, False), strict=True):
                        with branch:
                            store(sums, adds)

    return multiply_tile


multiply_floats = _register_tile(quantised=False)
multiply_pairs = _register_tile(quantised=True)


@instruction(types.void, types.int64, floats_type, floats_type, floats_type)
def add_weighted_rows(builder: Any, count: Any, entries: Any, right: Any, out: Any) -> None:
    """out += value * right[offset :] over STRIP floats, for each of one or more (value, offset) in `entries`."""
    lanes = [INT64(lane) for lane in range(0, STRIP, LANES)]
    sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in lanes]
    with _rolled_loop(builder, count) as index:
        entry = _advance(builder, entries, index, INT64(2))
        value = simd.emit_splat(builder, builder.load(entry))
        row = builder.gep(right, [builder.fptosi(builder.load(builder.gep(entry, [INT64(1)])), INT64)])
        for lane, total in zip(lanes, sums, strict=True):
            weights = simd.emit_load(builder, builder.gep(row, [lane]))
            builder.store(simd.emit_multiply_add(builder, value, weights, builder.load(total)), total)
    for lane, total in zip(lanes, sums, strict=True):
        target = builder.gep(out, [lane])
        simd.emit_store(builder, target, builder.fadd(simd.emit_load(builder, target), builder.load(total)))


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

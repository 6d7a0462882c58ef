"""The innermost loops, written out as LLVM so that they stay in registers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from plainnet.kernels import simd
from plainnet.kernels.simd import INT32, INT64, INTEGERS, VECTOR, Floats, floats_type, instruction
from plainnet.kernels.target import IS_NEON, LANES, PANEL, ROWS, STRIP, TERMS_PER_PREFETCH

_UNROLLED = 2  # terms. Four are no quicker


class Grid(NamedTuple):
    """A series of grids: cell (i, j) of the nth is at i * row + j * column + n * step."""

    start: Floats
    row: int
    column: int
    step: int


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
def rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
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


def advance(builder: Any, pointer: Any, count: Any, step: Any) -> Any:
    return builder.gep(pointer, [builder.mul(INT64(count) if isinstance(count, int) else count, step)])


def opaque(builder: Any, value: Any) -> Any:
    """Hides a value from LLVM, which would work out every address before a loop and spill them all."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Ask for a line in the second-level cache. Any address is safe."""
    read = INT32(0)
    second_level = INT32(2)
    data = INT32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data)


prefetch = instruction(types.void, floats_type)(emit_prefetch)


class _Cursor:
    """A pointer that a loop moves. It is opaque, so that addresses stay one register plus a constant or a stride."""

    def __init__(self, builder: Any, start: Any) -> None:
        self.builder = builder
        self.place = cgutils.alloca_once_value(builder, start)

    def at(self, *offsets: Any) -> Any:
        pointer = self.builder.load(self.place)
        for offset in offsets:
            pointer = self.builder.gep(pointer, [INT64(offset) if isinstance(offset, int) else offset])
        return pointer

    def move(self, offset: Any) -> None:
        self.builder.store(opaque(self.builder, self.at(offset)), self.place)


_Stream = types.Tuple((floats_type, types.int64))


@instruction(
    types.void, int, int, int, types.int64, types.int64, floats_type, types.int64, floats_type, floats_type,
    types.boolean, types.UniTuple(_Stream, 2),
)  # fmt: skip
def multiply_tile(builder: Any, quantised: int, transposed: int, vectors: int, *arguments: Any) -> None:
    """out = left @ right (or += with `add`), for at most ROWS rows of so many `vectors`.

    `stride` parts the rows of `left`, or if it is `transposed` its terms. Those of `right` and `out` are PANEL apart.
    If `quantised`, each term is a pair of int16, and the place after the last term holds the scales.
    The terms also prefetch `streams`, each a start and a pace: asked for in bursts, lines would queue and stall them.
    """
    rows, depth, left, stride, right, out, add, streams = arguments
    multiply_add, kind = (simd.emit_pair_multiply_add, INTEGERS) if quantised else (simd.emit_multiply_add, VECTOR)
    half = ROWS // 2  # an address can add one or two strides for nothing
    lefts = [_Cursor(builder, advance(builder, left, row, stride)) for row in ([0] if transposed else [0, half])]
    rights = _Cursor(builder, right)
    ahead = [cgutils.unpack_tuple(builder, stream) for stream in cgutils.unpack_tuple(builder, streams)]
    ahead = [(_Cursor(builder, start), pace) for start, pace in ahead]

    def from_right(term: int, vector: int) -> Any:
        return simd.emit_load(builder, rights.at(term * PANEL + vector * LANES))

    def from_left(term: int, row: int) -> Any:
        cursor, strides, offset = (lefts[0], term, row) if transposed else (lefts[row // half], row % half, term)
        place = cursor.at(builder.mul(stride, INT64(strides)), offset)
        # NEON multiplies by one lane for nothing, but LLVM would turn a plain load into a broadcast, which is not free.
        return simd.emit_splat(builder, builder.load_atomic(place, "monotonic", 4) if IS_NEON else builder.load(place))

    def add_terms(sums: dict[tuple[int, int], Any], count: int) -> None:
        for term in range(count):
            if term % TERMS_PER_PREFETCH == 0:
                for cursor, pace in ahead:
                    emit_prefetch(builder, cursor.at())
                    cursor.move(pace)
            factors = [from_right(term, vector) for vector in range(vectors)]
            for row in range(len(sums) // vectors):
                scalar = from_left(term, row)
                for vector, factor in enumerate(factors):
                    total = multiply_add(builder, scalar, factor, builder.load(sums[row, vector]))
                    builder.store(_pinned(builder, total) if quantised else total, sums[row, vector])
        rights.move(count * PANEL)
        for cursor in lefts:
            cursor.move(builder.mul(stride, INT64(count)) if transposed else count)

    def store(sums: dict[tuple[int, int], Any], adds: bool) -> None:
        for (row, vector), place in sums.items():
            total = builder.load(place)
            target = builder.gep(out, [INT64(row * PANEL + vector * LANES)])
            if quantised:
                total = builder.fmul(builder.sitofp(total, VECTOR), from_right(0, vector))
                total = builder.fmul(total, from_left(0, row), flags=["contract"])
            if adds:  # last, since short sums round less than one long one
                total = builder.fadd(total, simd.emit_load(builder, target), flags=["contract"])
            simd.emit_store(builder, target, total)

    for row_count in _cases(builder, rows, range(1, ROWS + 1)):
        cells = product(range(row_count), range(vectors))
        sums = {cell: cgutils.alloca_once_value(builder, kind(None)) for cell in cells}
        remaining = depth
        for count in (_UNROLLED, 1) if row_count >= ROWS - 1 else (1,):
            turns = builder.udiv(remaining, INT64(count))
            remaining = builder.urem(remaining, INT64(count))
            with builder.if_then(builder.icmp_signed(">", turns, INT64(0))), rolled_loop(builder, turns):
                add_terms(sums, count)
        with builder.if_else(add) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    store(sums, adds)


def _pinned(builder: Any, vector: Any) -> Any:
    """Keeps LLVM from regrouping integer sums, for which it has no registers to spare."""
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], side_effect=False)


@instruction(types.void, types.int64, floats_type, floats_type, floats_type)
def add_weighted_rows(builder: Any, count: Any, entries: Any, right: Any, out: Any) -> None:
    """out += value * right[offset :] over STRIP floats, for each of one or more (value, offset) in `entries`."""
    lanes = [INT64(lane) for lane in range(0, STRIP, LANES)]
    sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in lanes]
    with rolled_loop(builder, count) as index:
        entry = advance(builder, entries, index, INT64(2))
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
    rows = [simd.emit_load(builder, advance(builder, source, i, source_row)) for i in range(LANES)]
    weaves = [[first + lane // 2 + LANES * (lane % 2) for lane in range(LANES)] for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [simd.emit_shuffle(builder, rows[i], rows[i + half], weave) for i in range(half) for weave in weaves]
    for i, row in enumerate(rows):
        simd.emit_store(builder, advance(builder, target, i, target_row), row)

"""Kernels for dense layers. ReLU and dropout leave most inputs and gradients at zero, and those are skipped."""

from typing import Any, NamedTuple

from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.microkernels import add_weighted_rows, prefetch, transpose
from plainnet.kernels.pointwise import clear
from plainnet.kernels.simd import Floats, load, load_int16, multiply_add, splat, store
from plainnet.kernels.target import LANES, STRIP

TERMS = 64
"""Rows of the right matrix that stay in the first-level cache while every left row takes from them."""
STRETCH = 1024
"""Memory is fetched in pieces of this many floats. Shorter ones come more slowly."""


class MatrixJob(NamedTuple):
    """out = left @ right, in blocks of rows and columns. There are at least LANES columns."""

    left: Floats
    left_strides: tuple[int, int]
    entries: Floats
    """(blocks of rows, runs of TERMS, slot). In a slot, each row has a count and that many (value, offset)."""
    slot: int
    right: Floats
    """(depth, columns), or if `transposed` (columns, depth) with a depth of whole vectors."""
    transposed: int
    in_int16: int
    out: Floats
    rows: int
    depth: int
    columns: int
    rows_per_task: int
    columns_per_task: int
    stretch_bits: int
    """Of the vectors in each piece of `right` that is fetched."""


@kernel(MatrixJob)
def list_entries(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    down, run = divmod(task, -(-job.depth // TERMS))
    (row_step, term_step) = job.left_strides
    entries = job.entries + task * job.slot
    end = 0
    for row in range(down * job.rows_per_task, min((down + 1) * job.rows_per_task, job.rows)):
        source = job.left + (row * row_step + run * TERMS * term_step)
        head = end
        end = end + 1
        for term in range(min(TERMS, job.depth - run * TERMS)):
            value = source[term * term_step]
            entries[end] = value
            entries[end + 1] = term * STRIP
            end += 2 * (value != 0)
        entries[head] = (end - head) // 2


@helper
def vector_at(job: MatrixJob, column: int) -> int:
    return min(column, job.columns - LANES)  # the last vector overlaps the one before


class Later(NamedTuple):
    """Pieces of `right` that will soon be packed."""

    start: Floats
    step: int
    vector: int
    """The floats that LANES weights take up."""
    length_bits: int
    """Of the vectors in a piece."""


@helper
def later_pieces(job: MatrixJob, first: int, start: int, column: int) -> Later:
    """This strip's share of the next STRIP x STRETCH of `right`, or of the task's next TERMS rows."""
    share = TERMS * STRIP // LANES >> job.stretch_bits
    if job.transposed:
        stretch, offset = divmod(first, STRETCH)
        corner = (column + offset // TERMS * share) * job.depth + (stretch + 1) * STRETCH
        return Later(job.right + corner, job.depth, LANES, job.stretch_bits)
    corner = (first + TERMS + (column - start) // STRIP * share) * job.columns + start
    return Later(
        job.right + (corner >> job.in_int16), job.columns >> job.in_int16, LANES >> job.in_int16, job.stretch_bits
    )


@helper
def fetch(later: Later, vector: int) -> None:
    piece = vector >> later.length_bits
    place = vector & ((1 << later.length_bits) - 1)
    prefetch(later.start + (piece * later.step + place * later.vector))


@helper
def pack_right(job: MatrixJob, first: int, column: int, packed: Floats, taint: Floats, later: Later) -> None:
    """TERMS x STRIP of `right`. A column with a NaN or an infinity leaves NaN in `taint`, as a zero times it would."""
    terms = min(TERMS, job.depth - first)
    for top in range(0, terms, LANES):
        for lane in range(0, STRIP, LANES):
            start = vector_at(job, column + lane)
            found = splat(0)
            zero = splat(0)
            square = packed + (top * STRIP + lane)
            done = top * STRIP // LANES + lane
            if job.transposed:
                transpose(job.right + (start * job.depth + first + top), job.depth, square, STRIP)
            for term in range(min(LANES, terms - top)):
                if job.transposed:
                    weights = load(square + term * STRIP)
                else:
                    place = (first + top + term) * job.columns + start
                    weights = load_int16(job.right + place // 2) if job.in_int16 else load(job.right + place)
                    store(square + term * STRIP, weights)
                found = multiply_add(weights, zero, found)
                fetch(later, (done + term) // 2)
            store(taint + lane, load(taint + lane) + found)


@kernel(MatrixJob)
def multiply_matrices(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    down, across = divmod(task, -(-job.columns // job.columns_per_task))
    top = down * job.rows_per_task
    start = across * job.columns_per_task
    rows = min(job.rows_per_task, job.rows - top)
    stop = min(start + job.columns_per_task, job.columns)
    runs = -(-job.depth // TERMS)
    all_sums = scratch + TERMS * STRIP
    half = TERMS * STRIP // LANES // 2
    portion = -(-half // rows)  # packing fetches half of what comes later, and the rows share the rest
    clear(all_sums, (rows + 1) * job.columns_per_task)  # each strip's last row is its taint
    for run in range(runs):
        for column in range(start, stop, STRIP):
            sums = all_sums + (column - start) * (rows + 1)
            later = later_pieces(job, run * TERMS, start, column)
            pack_right(job, run * TERMS, column, scratch, sums + rows * STRIP, later)
            entry = job.entries + (down * runs + run) * job.slot
            for row in range(rows):
                for vector in range(row * portion, min((row + 1) * portion, half)):
                    fetch(later, half + vector)
                count = int(entry[0])
                if count:
                    add_weighted_rows(count, entry + 1, scratch, sums + row * STRIP)
                entry = entry + (1 + 2 * count)
    for row in range(rows):
        for column in range(start, stop, LANES):
            strip, lane = divmod(column - start, STRIP)
            sums = all_sums + (strip * (rows + 1) * STRIP + lane)
            total = load(sums + row * STRIP) + load(sums + rows * STRIP)
            store(job.out + ((top + row) * job.columns + vector_at(job, column)), total)


class ActiveRowsJob(NamedTuple):
    """For a few images, where the time goes on reading weights: those of a zero input are not even read."""

    x: Floats
    """(rows, depth)."""
    weights: Floats
    """(depth, columns), the columns being whole vectors."""
    in_int16: int
    sums: Floats
    """(parts of the depth, rows, columns)."""
    rows: int
    depth: int
    columns: int
    depth_per_task: int
    columns_per_task: int


@helper
def next_active(job: ActiveRowsJob, start: int, stop: int) -> int:
    for term in range(start, stop):
        for row in range(job.rows):
            if job.x[row * job.depth + term] != 0:
                return term
    return stop


@kernel(ActiveRowsJob)
def add_active_rows(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    columns = job.columns
    part, strip = divmod(task, -(-columns // job.columns_per_task))
    stop = min((part + 1) * job.depth_per_task, job.depth)
    own = range(strip * job.columns_per_task, min((strip + 1) * job.columns_per_task, columns), LANES)
    sums = job.sums + part * job.rows * columns
    term = next_active(job, part * job.depth_per_task, stop)
    for row in range(job.rows):
        clear(sums + (row * columns + own.start), own.stop - own.start)
    while term < stop:
        following = next_active(job, term + 1, stop)
        source = job.weights + (term * columns >> job.in_int16)
        later = job.weights + (following * columns >> job.in_int16)
        for row in range(job.rows):
            factor = splat(job.x[row * job.depth + term])
            target = sums + row * columns
            for column in range(own.start, own.stop, LANES):
                prefetch(later + (column >> job.in_int16))
                weight = load_int16(source + column // 2) if job.in_int16 else load(source + column)
                store(target + column, multiply_add(factor, weight, load(target + column)))
        term = following

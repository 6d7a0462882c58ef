"""Kernels for layers that combine neighbours: local response normalisation, and max pools of any window."""

from typing import Any, NamedTuple

from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.microkernels import prefetch
from plainnet.kernels.pointwise import Maps, clear, pixel
from plainnet.kernels.simd import Floats, Vector, load, splat, square_root, store, where_above
from plainnet.kernels.target import LANES
from plainnet.kernels.ties import repeats

PIXELS_PER_TASK = 32


class NormaliseJob(NamedTuple):
    """y = x d^-0.75, where d = k + c * (sum of x^2 over the channels within `reach`)."""

    x: Floats
    dy: Floats
    out: Floats
    """y, or with `backward` the gradient of x."""
    backward: int
    pixels: int
    channels: int
    reach: int
    constants: Floats
    """k and c."""


@helper
def window_sum(centre: Floats, reach: int) -> Vector:
    total = load(centre)
    for distance in range(1, reach + 1):
        total = total + load(centre + -distance) + load(centre + distance)
    return total


@kernel(NormaliseJob)
def normalise_responses(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    first = task * PIXELS_PER_TASK
    channels = job.channels
    count = min(PIXELS_PER_TASK, job.pixels - first)
    k = splat(job.constants[0])
    c = splat(job.constants[1])
    x = job.x + first * channels
    dy = job.dy + first * channels
    out = job.out + first * channels
    pitch = channels + LANES  # a vector of zeros on both sides of each pixel's channels
    squares = scratch + LANES
    shares = scratch + (LANES + count * pitch)
    for index in range(2 * count + 1):
        store(scratch + index * pitch, splat(0))
    for index in range(count):
        for channel in range(0, channels, LANES):
            value = load(x + (index * channels + channel))
            store(squares + (index * pitch + channel), value * value)
    for index in range(count):
        for channel in range(0, channels, LANES):
            here = index * channels + channel
            padded = index * pitch + channel
            root = square_root(square_root(splat(1) / (k + c * window_sum(squares + padded, job.reach))))
            factor = root * root * root
            passed = load((dy if job.backward else x) + here) * factor
            store(out + here, passed)
            if job.backward:
                store(shares + padded, passed * load(x + here) * factor * root)
    if job.backward:  # each x also acts through the d of its neighbours
        for index in range(count):
            for channel in range(0, channels, LANES):
                here = index * channels + channel
                total = window_sum(shares + (index * pitch + channel), job.reach)
                store(out + here, load(out + here) - splat(1.5) * c * load(x + here) * total)


class PoolJob(NamedTuple):
    x: Maps
    y: Maps
    """The output, or with `backward` its gradient."""
    dx: Maps
    backward: int
    side: int
    stride: int
    padding: int
    quantised: int
    """Whether x carries the rounding of int16."""
    rows_per_task: int
    """Of y: one, or all of an image's where windows overlap and would add to the same gradients."""


@helper
def covered(job: PoolJob, position: int, size: int) -> range:
    start = position * job.stride - job.padding
    return range(max(start, 0), min(start + job.side, size))


@helper
def is_tied(job: PoolJob, image: int, rows: range, columns: range, row: int, column: int) -> bool:
    """Whether a pixel repeats an earlier one of its window, and so cannot win."""
    x = job.x
    for i in range(rows.start, row + 1):
        for j in range(columns.start, column if i == row else columns.stop):
            if repeats(pixel(x, image, i, j), pixel(x, image, row, column), x.channels, job.quantised):
                return True
    return False


@helper
def take_largest(
    job: PoolJob, image: int, rows: range, columns: range, largest: Floats, places: Floats, noting: int
) -> None:
    """With the channels innermost, no comparison waits for the one before. `places` notes which cell won."""
    x = job.x
    earlier = pixel(x, image, rows.start, columns.start)
    cell = 0
    for i in rows:
        for j in columns:
            source = pixel(x, image, i, j)
            here = splat(cell)
            for c in range(0, 0 if noting and is_tied(job, image, rows, columns, i, j) else x.channels, LANES):
                prefetch(source + (c + 2 * x.width * x.channels))  # for the next row of windows
                value = load(source + c)
                best = load(earlier + c)
                store(largest + c, where_above(value, best, value, best))
                if noting:
                    store(places + c, where_above(value, best, here, load(places + c)))
            earlier = largest
            cell = cell + 1


@kernel(PoolJob)
def pool_image(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    x = job.x
    y = job.y
    zero = splat(0)
    places = scratch + job.x.channels
    image, first = divmod(task * job.rows_per_task, y.height)
    stop = first + job.rows_per_task
    if job.backward:
        top = covered(job, first, x.height).start
        bottom = x.height if stop == y.height else covered(job, stop, x.height).start
        clear(pixel(job.dx, image, top, 0), (bottom - top) * x.width * x.channels)
    for row in range(first, stop):
        for column in range(y.width):
            rows = covered(job, row, x.height)
            columns = covered(job, column, x.width)
            out = pixel(y, image, row, column)
            if not job.backward:
                take_largest(job, image, rows, columns, out, places, False)
                continue
            clear(places, x.channels)
            take_largest(job, image, rows, columns, scratch, places, True)
            cell = 0
            for i in rows:
                for j in columns:
                    target = pixel(job.dx, image, i, j)
                    here = splat(cell)
                    cell = cell + 1
                    for c in range(0, x.channels, LANES):
                        distance = load(places + c) - here
                        store(
                            target + c, load(target + c) + where_above(distance * distance, zero, zero, load(out + c))
                        )

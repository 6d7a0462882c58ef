"""Kernels for what follows a convolution: batch norm, ReLU and 2x2 max pooling, forward and backward."""

from typing import Any, NamedTuple

from plainnet.engine.cpu.jit import helper, kernel
from plainnet.engine.cpu.simd import Floats, Vector, load, multiply_add, splat, store, where_above
from plainnet.engine.cpu.target import LANES
from plainnet.engine.cpu.ties import repeats


class Maps(NamedTuple):
    """A batch of feature maps, (images, height, width, channels), with channels padded to whole vectors."""

    data: Floats
    height: int
    width: int
    channels: int


class Epilogue(NamedTuple):
    """y = pool(relu((z - centre) * scale + shift)), with a centre, scale and shift for each channel."""

    centre: Floats
    scale: Floats
    shift: Floats
    relu: int
    window: int
    """The side of the pooling window: 2, or 1 for none."""


@helper
def pixel(maps: Maps, image: int, row: int, column: int) -> Floats:
    return maps.data + ((image * maps.height + row) * maps.width + column) * maps.channels


@helper
def select(epilogue: Epilogue, channel: int, z: Floats, row: int, column: int) -> tuple[Vector, Vector, Vector]:
    """The largest normalised value in the window at `z`, its z - centre, and its place (0 to 3; the first of ties)."""
    centre = load(epilogue.centre + channel)
    scale = load(epilogue.scale + channel)
    shift = load(epilogue.shift + channel)
    centred = load(z) - centre
    place = splat(0)
    best = multiply_add(centred, scale, shift)
    if epilogue.window == 2:
        for other in range(1, 4):
            other_centred = load(z + (other // 2 * row + other % 2 * column)) - centre
            value = multiply_add(other_centred, scale, shift)
            centred = where_above(value, best, other_centred, centred)
            place = where_above(value, best, splat(other), place)
            best = where_above(value, best, value, best)
    return best, centred, place


@helper
def through_relu(epilogue: Epilogue, value: Vector, passed: Vector) -> Vector:
    """`passed` where ReLU lets `value` through, else zero."""
    return where_above(value, splat(0), passed, splat(0)) if epilogue.relu else passed


@helper
def epilogue_pixel(epilogue: Epilogue, first: int, channels: int, z: Floats, row: int, column: int, y: Floats) -> None:
    """One output pixel, for `channels` channels of which the first is channel `first` of the layer."""
    for c in range(0, channels, LANES):
        best, _, _ = select(epilogue, first + c, z + c, row, column)
        store(y + c, through_relu(epilogue, best, best))


@helper
def clear(start: Floats, count: int) -> None:
    for index in range(0, count, LANES):
        store(start + index, splat(0))


class MomentsJob(NamedTuple):
    z: Floats
    pixels: int
    channels: int
    pixels_per_task: int
    moments: Floats
    """(tasks, 3, channels): a rough mean, and the sums of the differences from it and of their squares."""


@kernel(MomentsJob)
def measure_moments(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    channels = job.channels
    first = task * job.pixels_per_task
    count = min(job.pixels_per_task, job.pixels - first)
    z = job.z + first * channels
    moments = job.moments + task * 3 * channels
    clear(moments, 3 * channels)
    for index in range(count):
        for c in range(0, channels, LANES):
            store(moments + c, load(moments + c) + load(z + (index * channels + c)))
    for c in range(0, channels, LANES):  # a second pass, from the cache, so that a large mean cannot cancel
        mean = load(moments + c) * splat(1 / count)
        total = splat(0)
        squares = splat(0)
        for index in range(count):
            difference = load(z + (index * channels + c)) - mean
            total = total + difference
            squares = multiply_add(difference, difference, squares)
        store(moments + c, mean)
        store(moments + (channels + c), total)
        store(moments + (2 * channels + c), squares)


class EpilogueJob(NamedTuple):
    z: Maps
    y: Maps
    """The output, or in the backward pass its gradient."""
    epilogue: Epilogue
    lines: int
    """Rows of `y` in the whole batch."""
    lines_per_task: int


@helper
def lines_of(job: EpilogueJob, task: int) -> range:
    return range(task * job.lines_per_task, min((task + 1) * job.lines_per_task, job.lines))


@helper
def restore_ties(z: Floats, row: int, channels: int, quantised: int) -> None:
    """In a 2x2 window, a pixel that repeats an earlier one becomes its copy, for the backward pass to see."""
    for place in range(1, 4):
        later = z + (place // 2 * row + place % 2 * channels)
        for other in range(place):
            first = z + (other // 2 * row + other % 2 * channels)
            if repeats(first, later, channels, quantised):
                for c in range(0, channels, LANES):
                    store(later + c, load(first + c))
                break


class ForwardJob(NamedTuple):
    layer: EpilogueJob
    quantised: int
    """Whether z carries the rounding of int16."""


@kernel(ForwardJob)
def epilogue_forward(jobs: Any, task: int, scratch: Floats) -> None:
    job, quantised = jobs[0]
    z = job.z
    y = job.y
    window = job.epilogue.window
    for line in lines_of(job, task):
        image, row = divmod(line, y.height)
        for column in range(y.width):
            source = pixel(z, image, row * window, column * window)
            target = pixel(y, image, row, column)
            epilogue_pixel(job.epilogue, 0, z.channels, source, z.width * z.channels, z.channels, target)
            if window == 2:
                restore_ties(source, z.width * z.channels, z.channels, quantised)


class SumsJob(NamedTuple):
    layer: EpilogueJob
    sums: Floats
    """(tasks, 2, channels): the sums of g and of g * (z - centre), g being the gradient before ReLU and pooling."""


@helper
def add_to_sums(sums: Floats, channels: int, g: Vector, centred: Vector) -> None:
    store(sums, load(sums) + g)
    store(sums + channels, multiply_add(g, centred, load(sums + channels)))


@kernel(SumsJob)
def sum_gradients(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0].layer
    z = job.z
    dy = job.y
    epilogue = job.epilogue
    channels = job.z.channels
    sums = jobs[0].sums + task * 2 * channels
    clear(sums, 2 * channels)
    for line in lines_of(job, task):
        image, row = divmod(line, dy.height)
        for column in range(dy.width):
            source = pixel(z, image, row * epilogue.window, column * epilogue.window)
            incoming = pixel(dy, image, row, column)
            for c in range(0, channels, LANES):
                best, centred, _ = select(epilogue, c, source + c, z.width * channels, channels)
                g = through_relu(epilogue, best, load(incoming + c))
                add_to_sums(sums + c, channels, g, centred)


class BackwardJob(NamedTuple):
    """dz = g * scale + (z - centre) * slope + offset. The last two terms flow through the batch's statistics.

    Without those, nothing waits for the sums, and this pass makes them too.
    """

    layer: EpilogueJob
    sums: Floats
    dz: Maps
    batch_statistics: int
    slope: Floats
    offset: Floats


@helper
def store_gradient(job: BackwardJob, image: int, row: int, column: int, c: int, g: Vector) -> None:
    epilogue = job.layer.epilogue
    dz = g * load(epilogue.scale + c)
    if job.batch_statistics:
        centred = load(pixel(job.layer.z, image, row, column) + c) - load(epilogue.centre + c)
        dz = dz + multiply_add(centred, load(job.slope + c), load(job.offset + c))
    store(pixel(job.dz, image, row, column) + c, dz)


@kernel(BackwardJob)
def epilogue_backward(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    z = job.layer.z
    dy = job.layer.y
    epilogue = job.layer.epilogue
    window = epilogue.window
    channels = z.channels
    zero = splat(0)
    sums = job.sums + task * 2 * channels
    clear(sums, 0 if job.batch_statistics else 2 * channels)
    for line in lines_of(job.layer, task):
        image, row = divmod(line, dy.height)
        for column in range(dy.width):
            source = pixel(z, image, row * window, column * window)
            incoming = pixel(dy, image, row, column)
            for c in range(0, channels, LANES):
                best, centred, place = select(epilogue, c, source + c, z.width * channels, channels)
                g = through_relu(epilogue, best, load(incoming + c))
                if not job.batch_statistics:
                    add_to_sums(sums + c, channels, g, centred)
                if window == 1:
                    store_gradient(job, image, row, column, c, g)
                    continue
                for other in range(4):
                    distance = place - splat(other)
                    routed = where_above(distance * distance, zero, zero, g)
                    store_gradient(job, image, 2 * row + other // 2, 2 * column + other % 2, c, routed)
        # Pooling drops the last row and column of an odd map, but they still count in the statistics.
        for z_row in range(row * window, z.height if row == dy.height - 1 else (row + 1) * window):
            for z_column in range(dy.width * window if z_row < dy.height * window else 0, z.width):
                for c in range(0, channels, LANES):
                    store_gradient(job, image, z_row, z_column, c, zero)

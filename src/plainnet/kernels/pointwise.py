"""Kernels for what follows a convolution: batch norm, ReLU or tanh, and 2x2 max pooling, forward and backward."""

from typing import Any, NamedTuple

from plainnet.kernels.constants import RELU, TANH
from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.simd import Floats, Vector, is_given, load, multiply_add, splat, store, where_above
from plainnet.kernels.target import LANES
from plainnet.kernels.ties import repeats

VALUES_PER_SUM = 2048


class Maps(NamedTuple):
    """A batch of feature maps, (images, height, width, channels), with channels padded to whole vectors."""

    data: Floats
    height: int
    width: int
    channels: int


class Epilogue(NamedTuple):
    """y = pool(activation((z - centre) * scale + shift))."""

    table: Floats
    """Rows with a value for each channel: the centre, the scale and the shift."""
    channels: int
    activation: int
    window: int
    """The side of the pooling window: 2, or 1 for none."""


@helper
def pixel(maps: Maps, image: int, row: int, column: int) -> Floats:
    return maps.data + ((image * maps.height + row) * maps.width + column) * maps.channels


@helper
def norm_of(epilogue: Epilogue, channel: int) -> tuple[Vector, Vector, Vector]:
    start = epilogue.table + channel
    return load(start), load(start + epilogue.channels), load(start + 2 * epilogue.channels)


@helper
def select(norm: tuple[Vector, ...], window: int, z: Floats, row: int, column: int) -> tuple[Vector, Vector, Vector]:
    """The largest normalised value in the window at `z`, its z - centre, and its place (0 to 3; the first of ties)."""
    centre, scale, shift = norm
    centred = load(z) - centre
    place = splat(0)
    best = multiply_add(centred, scale, shift)
    if window == 2:
        for other in range(1, 4):
            other_centred = load(z + (other // 2 * row + other % 2 * column)) - centre
            value = multiply_add(other_centred, scale, shift)
            centred = where_above(value, best, other_centred, centred)
            place = where_above(value, best, splat(other), place)
            best = where_above(value, best, value, best)
    return best, centred, place


@helper
def clamp(value: Vector, most: float) -> Vector:
    """To plus or minus `most`. A NaN stays."""
    floored = where_above(value, splat(-most), value, splat(-most))
    return where_above(splat(0) - floored, splat(-most), floored, splat(most))


@helper
def tanh(value: Vector) -> Vector:
    """Lambert's continued fraction gives tanh(x / 4) as p / q. Then tanh 2x = 2 p q / (p^2 + q^2), twice."""
    x = clamp(value, 10) * splat(1 / 4)  # from there on, float32 rounds it to 1
    s = x * x
    p = x * (splat(1) + s * (splat(5 / 39) + s * (splat(2 / 715) + s * splat(1 / 135135))))
    q = splat(1) + s * (splat(6 / 13) + s * (splat(10 / 429) + s * splat(4 / 19305)))
    for _ in range(2):
        p, q = (p + p) * q, multiply_add(p, p, q * q)
    return clamp(p / q, 1)


@helper
def activate(activation: int, value: Vector) -> Vector:
    if activation == RELU:
        return where_above(value, splat(0), value, splat(0))
    return tanh(value) if activation == TANH else value


@helper
def before_activation(activation: int, value: Vector, gradient: Vector) -> Vector:
    """The gradient of `value`, from that of its activation."""
    if activation == RELU:
        return where_above(value, splat(0), gradient, splat(0))
    if activation == TANH:
        y = tanh(value)
        return gradient * (splat(1) - y * y)
    return gradient


@helper
def clear(start: Floats, count: int) -> None:
    for index in range(0, count, LANES):
        store(start + index, splat(0))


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
            for c in range(0, z.channels, LANES):
                best, _, _ = select(norm_of(job.epilogue, c), window, source + c, z.width * z.channels, z.channels)
                store(target + c, activate(job.epilogue.activation, best))
            if window == 2:
                restore_ties(source, z.width * z.channels, z.channels, quantised)


class SumsJob(NamedTuple):
    layer: EpilogueJob
    sums: Floats
    """(tasks, 2, channels): the sums of g and of g * (z - centre), g being the gradient of the normalised z."""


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
                best, centred, _ = select(
                    norm_of(epilogue, c), epilogue.window, source + c, z.width * channels, channels
                )
                g = before_activation(epilogue.activation, best, load(incoming + c))
                add_to_sums(sums + c, channels, g, centred)


class BackwardJob(NamedTuple):
    """dz = g * scale + (z - centre) * slope + offset. The last two terms flow through the batch's statistics.

    Without those, nothing waits for the sums, and this pass makes them too.
    """

    layer: EpilogueJob
    sums: Floats
    dz: Maps
    line: Floats
    """Rows of the slope and the offset, under batch statistics."""


@helper
def store_gradient(job: BackwardJob, image: int, row: int, column: int, c: int, g: Vector) -> None:
    centre, scale, _ = norm_of(job.layer.epilogue, c)
    dz = g * scale
    if is_given(job.line):
        centred = load(pixel(job.layer.z, image, row, column) + c) - centre
        dz = dz + multiply_add(centred, load(job.line + c), load(job.line + (job.dz.channels + c)))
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
    clear(sums, 0 if is_given(job.line) else 2 * channels)
    for line in lines_of(job.layer, task):
        image, row = divmod(line, dy.height)
        for column in range(dy.width):
            source = pixel(z, image, row * window, column * window)
            incoming = pixel(dy, image, row, column)
            for c in range(0, channels, LANES):
                best, centred, place = select(
                    norm_of(epilogue, c), epilogue.window, source + c, z.width * channels, channels
                )
                g = before_activation(epilogue.activation, best, load(incoming + c))
                if not is_given(job.line):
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


class PartsJob(NamedTuple):
    parts: Floats
    how_many: int
    size: int
    total: Floats


@kernel(PartsJob)
def add_parts(jobs: Any, task: int, scratch: Floats) -> None:
    """Always in the same order."""
    parts, count, size, total = jobs[0]
    earlier = parts
    for part in range(1, count):
        for index in range(task * VALUES_PER_SUM, min((task + 1) * VALUES_PER_SUM, size), LANES):
            store(total + index, load(earlier + index) + load(parts + (part * size + index)))
        earlier = total

"""Kernels that compare two batches of maps, or pool one by its energy. A task is a strip of one image's pixels."""

from typing import Any, NamedTuple

from plainnet.kernels.constants import SHORTEST, SMALLEST_ENERGY, WINDOW
from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.pointwise import Maps, clear, pixel
from plainnet.kernels.simd import (
    Floats,
    Vector,
    load,
    multiply_add,
    splat,
    square_root,
    store,
    sum_across,
    where_above,
)
from plainnet.kernels.target import LANES

PIXELS_PER_TASK = 256


class Pair(NamedTuple):
    """Each is (images, pixels, channels). One image may stand for all, with a step of zero."""

    a: Floats
    b: Floats
    a_step: int
    b_step: int
    pixels: int
    channels: int


@helper
def strip_of(pair: Pair, task: int) -> tuple[int, range]:
    image, strip = divmod(task, -(-pair.pixels // PIXELS_PER_TASK))
    return image, range(strip * PIXELS_PER_TASK, min((strip + 1) * PIXELS_PER_TASK, pair.pixels))


@helper
def pixels_at(pair: Pair, image: int, place: int) -> tuple[Floats, Floats]:
    return pair.a + (image * pair.a_step + place * pair.channels), pair.b + (
        image * pair.b_step + place * pair.channels
    )


@helper
def length_of(x: Floats, channels: int) -> Vector:
    squares = splat(0)
    for c in range(0, channels, LANES):
        squares = multiply_add(load(x + c), load(x + c), squares)
    return square_root(sum_across(squares))


class DistanceJob(NamedTuple):
    pair: Pair
    weights: Floats
    backward: int
    dy: Floats
    """For each image, the gradient of its summed distance."""
    out: Floats
    """A vector of sums for each task, or with `backward` the gradient of a."""


@kernel(DistanceJob)
def unit_distances(jobs: Any, task: int, scratch: Floats) -> None:
    """With u = a / |a|, d = u - b / |b| and g = w d: the distance is g.d, and its gradient 2 (g - u (g.u)) / |a|."""
    pair, weights, backward, dy, out = jobs[0]
    channels = pair.channels
    image, places = strip_of(pair, task)
    total = splat(0)
    for place in places:
        a, b = pixels_at(pair, image, place)
        length = length_of(a, channels)
        ours = splat(1) / (length + splat(SHORTEST))
        theirs = splat(1) / (length_of(b, channels) + splat(SHORTEST))
        along = splat(0)
        for c in range(0, channels, LANES):
            unit = load(a + c) * ours
            gap = unit - load(b + c) * theirs
            weighted = gap * load(weights + c)
            store(scratch + c, weighted)
            along = multiply_add(weighted, unit if backward else gap, along)
        total = total + along
        if backward:
            along = where_above(length, splat(0), sum_across(along) / length, splat(0))
            factor = splat(2 * dy[image]) * ours
            gradient = out + (image * pair.pixels + place) * channels
            for c in range(0, channels, LANES):
                store(gradient + c, (load(scratch + c) - load(a + c) * along) * factor)
    if not backward:
        store(out + task * LANES, total)


class MomentsJob(NamedTuple):
    pair: Pair
    sums: Floats
    """(tasks, 5, channels): of a, b, a^2, b^2 and (a - b)^2, each map less its first pixel so that nothing cancels."""


@kernel(MomentsJob)
def paired_sums(jobs: Any, task: int, scratch: Floats) -> None:
    pair, sums = jobs[0]
    channels = pair.channels
    image, places = strip_of(pair, task)
    sums = sums + task * 5 * channels
    clear(sums, 5 * channels)
    first_a, first_b = pixels_at(pair, image, 0)
    for place in places:
        a, b = pixels_at(pair, image, place)
        for c in range(0, channels, LANES):
            ours = load(a + c) - load(first_a + c)
            theirs = load(b + c) - load(first_b + c)
            for row, term in enumerate((ours, theirs, ours * ours, theirs * theirs, (ours - theirs) * (ours - theirs))):
                store(sums + (row * channels + c), load(sums + (row * channels + c)) + term)


class LinesJob(NamedTuple):
    pair: Pair
    table: Floats
    """(images, 5, channels): the means of a and b, a constant, and the slopes in a and in a - b."""
    out: Floats


@kernel(LinesJob)
def moments_gradient(jobs: Any, task: int, scratch: Floats) -> None:
    pair, table, out = jobs[0]
    channels = pair.channels
    image, places = strip_of(pair, task)
    table = table + image * 5 * channels
    for place in places:
        a, b = pixels_at(pair, image, place)
        for c in range(0, channels, LANES):
            ours = load(a + c) - load(table + c)
            gap = ours - (load(b + c) - load(table + (channels + c)))
            line = multiply_add(ours, load(table + (3 * channels + c)), load(table + (2 * channels + c)))
            store(
                out + ((image * pair.pixels + place) * channels + c),
                multiply_add(gap, load(table + (4 * channels + c)), line),
            )


class EnergyJob(NamedTuple):
    x: Maps
    y: Maps
    backward: int
    dy: Maps
    dx: Maps


@kernel(EnergyJob)
def pool_energy(jobs: Any, task: int, scratch: Floats) -> None:
    """One row of y = sqrt(the window's sum of x^2), or with `backward` one of dx = x (the window's sum of dy / y)."""
    x, y, backward, dy, dx = jobs[0]
    channels = x.channels
    target = dx if backward else y
    image, row = divmod(task, target.height)
    for column in range(target.width):
        clear(scratch, channels)
        for down in range(3):
            for across in range(3):
                weight = splat(WINDOW[down] * WINDOW[across])
                if backward:
                    i, odd_row = divmod(row + 1 - down, 2)
                    j, odd_column = divmod(column + 1 - across, 2)
                    is_inside = not (odd_row or odd_column) and 0 <= i < y.height and 0 <= j < y.width
                    for c in range(0, channels * is_inside, LANES):
                        share = load(pixel(dy, image, i, j) + c) / load(pixel(y, image, i, j) + c)
                        store(scratch + c, multiply_add(weight, share, load(scratch + c)))
                else:
                    i = 2 * row - 1 + down
                    j = 2 * column - 1 + across
                    for c in range(0, channels * (0 <= i < x.height and 0 <= j < x.width), LANES):
                        value = load(pixel(x, image, i, j) + c)
                        store(scratch + c, multiply_add(weight * value, value, load(scratch + c)))
        for c in range(0, channels, LANES):
            if backward:
                result = load(scratch + c) * load(pixel(x, image, row, column) + c)
            else:
                result = square_root(load(scratch + c) + splat(SMALLEST_ENERGY))
            store(pixel(target, image, row, column) + c, result)

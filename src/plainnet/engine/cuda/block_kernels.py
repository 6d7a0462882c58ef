"""y = pool(relu((z - centre) * scale + shift)) on a convolution's output z, its batch statistics, and its gradients.

A window is SIDE x SIDE pixels, where SIDE is 1 without a pool. `floor` is 0 for ReLU, and else minus infinity.
"""

import triton
import triton.language as tl

from plainnet.engine.cuda.launch import (
    CHANNELS,
    MOST_SUMMING,
    PIXELS,
    beats,
    own_pixels,
    own_share,
    read,
    write,
)

# Sizes that would otherwise be compiled for again whenever they are, or are not, a multiple of 16.
_kernel = triton.jit(do_not_specialize=["windows", "height", "width"])


@triton.jit
def _vector(values, channel, channels, default):
    return default if values is None else tl.load(values + channel, channel < channels, 0.0)


@triton.jit
def _leave_part(parts, row, channel, channels, place, sharing, values):
    """`parts` is (rows, channels, sharing)."""
    tl.store(parts + (row * channels + channel) * sharing + place, values, channel < channels)


@triton.jit
def _parts_of(parts, row, channel, channels, sharing):
    place = tl.arange(0, MOST_SUMMING)
    return tl.load(parts + (row * channels + channel) * sharing + place, place < sharing, 0.0)


@triton.jit(do_not_specialize=["pixels"])
def measure_parts(z, parts, pixels, channels):
    """Each program's count, mean and summed squared deviation. Its sums are taken about its first tile's mean."""
    channel, place, sharing = own_share(channels)
    pixel = own_pixels(place)
    first = read(z, pixel, channel, channels, pixel < pixels)
    origin = tl.sum(first, 0, keep_dims=True) / tl.minimum(pixels - place * PIXELS, PIXELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
    count = 0
    tile = place
    while tile * PIXELS < pixels:
        pixel = own_pixels(tile)
        deviation = tl.where(pixel < pixels, read(z, pixel, channel, channels, pixel < pixels) - origin, 0.0)
        total += deviation
        squares += deviation * deviation
        count += tl.minimum(pixels - tile * PIXELS, PIXELS)
        tile += sharing
    mean = tl.sum(total, 0, keep_dims=True) / count
    spread = tl.sum(squares, 0, keep_dims=True) - count * mean * mean
    _leave_part(parts, 0, channel, channels, place, sharing, count.to(tl.float32))
    _leave_part(parts, 1, channel, channels, place, sharing, origin + mean)
    _leave_part(parts, 2, channel, channels, place, sharing, spread)


@triton.jit(do_not_specialize=["sharing"])
def join_statistics(parts, table, bias, gain, running_mean, running_var, rate, eps, sharing):
    """One program for each channel. Fills the rows of `table`: centre, scale and inverse deviation."""
    channel = tl.program_id(0)
    channels = tl.num_programs(0)
    counts = _parts_of(parts, 0, channel, channels, sharing)
    means = _parts_of(parts, 1, channel, channels, sharing)
    count = tl.sum(counts)
    mean = tl.sum(counts * means) / count
    spread = tl.sum(_parts_of(parts, 2, channel, channels, sharing) + counts * (means - mean) * (means - mean))
    inverse_deviation = 1 / tl.sqrt_rn(spread / count + eps)
    own_bias = _vector(bias, channel, channels, 0.0)
    tl.store(table + channel, mean + 0 * own_bias)  # the mean takes the bias out again, though not a NaN
    tl.store(table + channels + channel, inverse_deviation * _vector(gain, channel, channels, 1.0))
    tl.store(table + 2 * channels + channel, inverse_deviation)
    if running_mean is not None:
        tl.store(running_mean + channel, (1 - rate) * tl.load(running_mean + channel) + rate * (mean + own_bias))
        tl.store(running_var + channel, (1 - rate) * tl.load(running_var + channel) + rate * spread / (count - 1))


@triton.jit
def _locate(window, windows, height, width, SIDE: tl.constexpr):
    """A window's first pixel, its rows and columns within the map, and its pixel in the output."""
    if SIDE == 1:
        rows = (window < windows).to(tl.int32)
        return window, rows, rows, window
    else:  # noqa: RET505 (Triton would compile the rest too)
        across = tl.cdiv(width, SIDE)
        down = tl.cdiv(height, SIDE)
        column = window % across
        row = window // across % down
        image = window // across // down
        corner = (image * height + row * SIDE) * width + column * SIDE
        rows = tl.where(window < windows, height - row * SIDE, 0)
        return corner, rows, width - column * SIDE, (image * (height // SIDE) + row) * (width // SIDE) + column


@triton.jit
def _winners(z, corner, is_whole, width, channel, channels, centre, scale, shift, SIDE: tl.constexpr):
    """The largest value in each window before ReLU, its place there, and its z - centre."""
    centred = read(z, corner, channel, channels, is_whole) - centre
    best = centred * scale + shift
    winner = tl.zeros((PIXELS, CHANNELS), tl.int32)
    for tap in tl.static_range(1, SIDE * SIDE):
        other = read(z, corner + tap // SIDE * width + tap % SIDE, channel, channels, is_whole) - centre
        value = other * scale + shift
        wins = beats(value, best)
        best = tl.where(wins, value, best)
        winner = tl.where(wins, tap, winner)
        centred = tl.where(wins, other, centred)
    return best, winner, centred


@_kernel
def epilogue(z, y, centres, scales, shifts, floor, windows, height, width, channels, SIDE: tl.constexpr):
    channel, place, _ = own_share(channels)
    centre = _vector(centres, channel, channels, 0.0)
    scale = _vector(scales, channel, channels, 1.0)
    shift = _vector(shifts, channel, channels, 0.0)
    corner, rows, columns, output = _locate(own_pixels(place), windows, height, width, SIDE)
    is_whole = (rows >= SIDE) & (columns >= SIDE)
    best, _, _ = _winners(z, corner, is_whole, width, channel, channels, centre, scale, shift, SIDE)
    write(y, output, channel, channels, is_whole, tl.where(best <= floor, floor, best))


@_kernel
def epilogue_backward(
    z, dy, dz, parts, centres, scales, shifts, slopes, offsets,
    floor, windows, height, width, channels, SIDE: tl.constexpr,
):  # fmt: skip
    """With g the gradient before ReLU: dz = g scale + (z - centre) slope + offset, if there is a `dz`.

    If there are `parts`, they get the sums of g and of g (z - centre).
    """
    channel, place, sharing = own_share(channels)
    centre = _vector(centres, channel, channels, 0.0)
    scale = _vector(scales, channel, channels, 1.0)
    shift = _vector(shifts, channel, channels, 0.0)
    slope = _vector(slopes, channel, channels, 0.0)
    offset = _vector(offsets, channel, channels, 0.0)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    centred_total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    tile = place
    while tile * PIXELS < windows:
        corner, rows, columns, output = _locate(own_pixels(tile), windows, height, width, SIDE)
        is_whole = (rows >= SIDE) & (columns >= SIDE)
        best, winner, centred = _winners(z, corner, is_whole, width, channel, channels, centre, scale, shift, SIDE)
        gradient = tl.where(best <= floor, 0.0, read(dy, output, channel, channels, is_whole))
        total += gradient
        centred_total += gradient * centred
        if dz is not None:
            for tap in tl.static_range(SIDE * SIDE):
                pixel = corner + tap // SIDE * width + tap % SIDE
                is_inside = (rows > tap // SIDE) & (columns > tap % SIDE)
                values = tl.where(winner == tap, gradient * scale, 0.0)
                if slopes is not None:
                    own = centred if SIDE == 1 else read(z, pixel, channel, channels, is_inside) - centre
                    values += own * slope + offset
                write(dz, pixel, channel, channels, is_inside, values)
        tile += sharing
    if parts is not None:
        _leave_part(parts, 0, channel, channels, place, sharing, tl.sum(total, 0, keep_dims=True))
        if centres is not None:
            _leave_part(parts, 1, channel, channels, place, sharing, tl.sum(centred_total, 0, keep_dims=True))


@triton.jit(do_not_specialize=["pixels", "sharing"])
def join_gradients(parts, table, results, pixels, sharing):
    """Under batch statistics. Fills `results`: the gradients of bias, gain and shift, then dz's slope and offset."""
    channel = tl.program_id(0)
    channels = tl.num_programs(0)
    scale = tl.load(table + channels + channel)
    inverse_deviation = tl.load(table + 2 * channels + channel)
    total = tl.sum(_parts_of(parts, 0, channel, channels, sharing))
    gain_gradient = tl.sum(_parts_of(parts, 1, channel, channels, sharing)) * inverse_deviation
    slope = -scale * gain_gradient * inverse_deviation / pixels
    tl.store(results + channel, 0 * (total + slope))
    tl.store(results + channels + channel, gain_gradient)
    tl.store(results + 2 * channels + channel, total)
    tl.store(results + 3 * channels + channel, slope)
    tl.store(results + 4 * channels + channel, -scale * total / pixels)

"""Batch norm's arithmetic on whole channels, in float64. A task is LANES channels."""

import math
from typing import Any, NamedTuple

from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.simd import Floats, is_given
from plainnet.kernels.target import LANES

MOMENTS = 4
"""For a block of pixels: an origin, their count, and the sums of their differences from it and of their squares."""


class Vectors(NamedTuple):
    """A convolution's bias, and its norm's gain and shift, or the gradients of those. Any may be missing."""

    bias: Floats
    gain: Floats
    shift: Floats


class NormJob(NamedTuple):
    channels: int
    padded: int
    parameters: Vectors
    moments: Floats
    """The batch's, if they are what counts. They move any running statistics, as in `nn.BatchNorm2d`."""
    blocks: int
    running_mean: Floats
    running_var: Floats
    eps: float
    momentum: float
    table: Floats
    """An epilogue's, with a fourth row for the inverse deviation."""


@helper
def value_or(vector: Floats, channel: int, default: float) -> float:
    return vector[channel] if is_given(vector) else default


@helper
def join(moments: Floats, blocks: int, row: int) -> tuple[float, float, float]:
    """The count, the mean, and the summed squared deviation of one channel."""
    count = total = squares = 0.0
    for block in range(blocks):
        own = moments + block * MOMENTS * row
        gap = own[0] * 1.0 - moments[0]
        count += own[row]
        total += own[2 * row] + own[row] * gap
        squares += own[3 * row] + gap * (2 * own[2 * row] + own[row] * gap)
    spread = squares - total * total / count
    return count, moments[0] + total / count, 0.0 if spread < 0 else spread


@kernel(NormJob)
def fill_table(jobs: Any, task: int, scratch: Floats) -> None:
    channels, row, (biases, gains, shifts), moments, blocks, running_mean, running_var, eps, momentum, table = jobs[0]
    for c in range(task * LANES, (task + 1) * LANES):
        if c >= channels:
            table[c] = table[row + c] = table[2 * row + c] = table[3 * row + c] = 0
            continue
        bias = value_or(biases, c, 0.0)
        mean = value_or(running_mean, c, 0.0)
        variance = value_or(running_var, c, 1.0)
        if is_given(moments):
            count, centre, spread = join(moments + c, blocks, row)
            if is_given(running_mean):
                running_mean[c] = (1 - momentum) * mean + momentum * (centre + bias)
                running_var[c] = (1 - momentum) * variance + momentum * spread / (count - 1)
            mean = centre + bias
            variance = spread / count
        inverse_deviation = 1 / math.sqrt(variance + eps)
        table[c] = mean - bias
        table[row + c] = inverse_deviation * value_or(gains, c, 1.0)
        table[2 * row + c] = value_or(shifts, c, 0.0)
        table[3 * row + c] = inverse_deviation


class GradientsJob(NamedTuple):
    channels: int
    padded: int
    table: Floats
    sums: Floats
    """(parts, 2, padded): of g and of g * (z - centre)."""
    parts: int
    pixels: int
    gradients: Vectors
    line: Floats
    """Under batch statistics, rows for the slope and the offset of what flows back through them."""


@kernel(GradientsJob)
def join_gradients(jobs: Any, task: int, scratch: Floats) -> None:
    channels, row, table, sums, parts, pixels, (biases, gains, shifts), line = jobs[0]
    for c in range(task * LANES, (task + 1) * LANES):
        total = centred_total = 0.0
        for part in range(parts):
            total += sums[2 * part * row + c]
            centred_total += sums[(2 * part + 1) * row + c]
        scale = table[row + c]
        bias_gradient = total * scale
        gain_gradient = centred_total * table[3 * row + c]
        if is_given(line):
            line[c] = -scale * gain_gradient * table[3 * row + c] / pixels
            line[row + c] = -bias_gradient / pixels
            bias_gradient = 0 * (bias_gradient + line[c])  # the mean takes the bias out again, though not a NaN
        for vector, gradient in ((biases, bias_gradient), (gains, gain_gradient), (shifts, total)):
            if c < channels and is_given(vector):
                vector[c] = gradient

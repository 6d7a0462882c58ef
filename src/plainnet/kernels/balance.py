"""A quick look at a few of a layer's filters, which spares most layers the whole of `engine.cpu.balance`."""

from typing import Any, NamedTuple

from plainnet.kernels.jit import kernel
from plainnet.kernels.microkernels import prefetch
from plainnet.kernels.simd import Floats, floats_at

LEAST_EVEN_SIZE = 1 / 4  # of the mean. Rounding grows at most as much, and the public VGG16 stays above it
IGNORED = 1 / 64
MOST_IGNORED = 0.25
_OUTPUTS_SAMPLED = 16
_AHEAD = 24


class SampleJob(NamedTuple):
    """A task is a group of the convolution. Its scratch holds two floats for each input."""

    weight: Floats
    shape: tuple[int, int, int]
    """Outputs, inputs and taps."""
    strides: tuple[int, int, int, int, int]
    """Of groups, outputs, inputs, rows and columns."""
    verdicts: int
    """The address of a float for each group, which is set if it is uneven."""


@kernel(SampleJob)
def find_uneven(jobs: Any, group: int, scratch: Floats) -> None:
    weight, (outputs, inputs, taps), (per_group, per_output, per_input, per_row, per_column), verdicts = jobs[0]
    sizes = scratch
    shares = scratch + inputs
    sample = range(0, outputs, max(1, outputs // _OUTPUTS_SAMPLED))
    is_even = True
    for output in sample:
        total = 0.0
        for channel in range(inputs):
            cells = weight + (group * per_group + output * per_output + channel * per_input)
            prefetch(cells + _AHEAD * per_input)
            size = 0.0
            for row in range(taps):
                for column in range(taps):
                    size += abs(cells[row * per_row + column * per_column])
            sizes[channel] = size
            total += size
        ignored = 0
        per_size = inputs / total if total else 0.0
        for channel in range(inputs):
            shares[channel] = (shares[channel] if output else 0.0) + sizes[channel] * per_size
            ignored += sizes[channel] * per_size < IGNORED
        is_even &= total == 0 or ignored <= MOST_IGNORED * inputs
    for channel in range(inputs):
        is_even &= shares[channel] >= LEAST_EVEN_SIZE * len(sample)
    floats_at(verdicts)[group] = not is_even

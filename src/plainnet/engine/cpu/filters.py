"""Between a layer's weights and their transformed panels, in both directions."""

from typing import Any, NamedTuple

from plainnet.engine.cpu.jit import helper, kernel
from plainnet.engine.cpu.microkernels import Grid, transform, transpose
from plainnet.engine.cpu.products import Prefetch
from plainnet.engine.cpu.quantise import pairs_in, quantise
from plainnet.engine.cpu.simd import Floats
from plainnet.engine.cpu.target import LANES, PANEL
from plainnet.engine.cpu.tiles import RUN, SQUARE, SQUARES, Plan, panel_width, positions

transform_filter = transform(lambda scheme: scheme.filter, Grid)
transform_filter_gradient = transform(lambda scheme: scheme.filter.T, Grid)


class Weights(NamedTuple):
    """A layer's weights, (filters, channels, taps, taps), with both counts padded to whole vectors."""

    data: Floats
    channels: int
    channels_last: int


@helper
def filter_square(plan: Plan, weights: Weights, first_filter: int, first_channel: int) -> tuple[Floats, int, int, int]:
    """Where LANES x LANES filters start, the step between their runs of LANES floats, and the steps between taps and
    between channels once each run has been transposed."""
    cells = plan.taps**2
    start = weights.data + first_filter * weights.channels * cells
    if weights.channels_last:
        return start + first_channel, weights.channels, SQUARE, LANES
    return start + first_channel * cells, LANES, LANES, cells * LANES


@helper
def gather_square(plan: Plan, weights: Weights, backward: int, output: int, first_input: int, staging: Floats) -> Grid:
    """LANES x LANES filters, with outputs in the lanes. For the data gradient they are rotated, and the two swap."""
    cells = plan.taps**2
    corner = (first_input, output) if backward else (output, first_input)
    start, run_step, tap, channel = filter_square(plan, weights, *corner)
    if backward and weights.channels_last:  # they already lie that way
        return Grid(start + (cells - 1) * run_step, -plan.taps * run_step, -run_step, weights.channels * cells)
    for run in range(cells):
        transpose(start + run * run_step, weights.channels * cells, staging + run * SQUARE, LANES)
    if not backward:
        return Grid(staging, plan.taps * tap, tap, channel)
    for index in range(cells):
        transpose(staging + index * tap, channel, staging + (2 * cells - 1 - index) * SQUARE, LANES)
    return Grid(staging + cells * SQUARE, plan.taps * SQUARE, SQUARE, LANES)


class FiltersJob(NamedTuple):
    plan: Plan
    weights: Weights
    backward: int
    filters: Floats


@helper
def transform_panel(job: FiltersJob, panel: int, start: int, filters: Floats, staging: Floats) -> None:
    """One panel of filters, for the span of input channels that begins at `start`."""
    plan = job.plan
    floats = staging + SQUARES
    floats_step = (RUN + 1) * LANES
    stop = min(start + plan.span, plan.inputs)
    for first in range(start, stop, RUN):
        channels = min(RUN, stop - first)
        for lane in range(0, panel_width(plan, panel), LANES):
            for channel in range(0, channels, LANES):
                source = gather_square(plan, job.weights, job.backward, panel * PANEL + lane, first + channel, staging)
                if plan.quantised:
                    target = positions(plan, floats + channel * LANES, floats_step, LANES)
                    count = LANES
                else:
                    corner = filters + ((first + channel - start) * PANEL + lane)
                    target = positions(plan, corner, plan.filter_step, PANEL)
                    count = min(LANES, channels - channel)
                transform_filter(plan.scheme, source, target, count)
            for position in range(plan.points**2 if plan.quantised else 0):
                run = filters + (position * plan.filter_step + first // RUN * (RUN // 2 + 1) * PANEL + lane)
                padded = -(-channels // LANES) * LANES
                quantise(floats + position * floats_step, LANES, padded, run, PANEL, pairs_in(channels), False)


@helper
def next_span(job: FiltersJob, panel: int, start: int) -> Prefetch:
    """The weights that `transform_panel` will read for the span at `start`."""
    plan = job.plan
    weights = job.weights
    cells = plan.taps**2
    inputs = max(0, min(plan.span, plan.inputs - start))
    width = panel_width(plan, panel)
    first_filter = panel * PANEL
    filters = width
    first_channel = start
    channels = inputs
    if job.backward:
        first_filter = start
        filters = inputs
        first_channel = panel * PANEL
        channels = width
    corner = filter_square(plan, weights, first_filter, first_channel)[0]
    row = weights.channels * cells
    return Prefetch(corner, -(-channels * cells // plan.span), row, 0 if weights.channels_last else filters)


@helper
def restore_panel(plan: Plan, sums: Floats, panel: int, gradient: Weights, staging: Floats) -> None:
    """The transpose of `transform_panel`."""
    for lane in range(0, panel_width(plan, panel), LANES):
        for first_input in range(0, plan.inputs, LANES):
            start, run_step, tap, channel = filter_square(plan, gradient, panel * PANEL + lane, first_input)
            source = positions(plan, sums + (first_input * PANEL + lane), plan.filter_step, PANEL)
            target = Grid(staging, plan.taps * tap, tap, channel)
            transform_filter_gradient(plan.scheme, source, target, min(LANES, plan.inputs - first_input))
            for run in range(plan.taps**2):
                transpose(staging + run * SQUARE, LANES, start + run * run_step, gradient.channels * plan.taps**2)


@kernel(FiltersJob)
def prepare_filters(jobs: Any, panel: int, scratch: Floats) -> None:
    job = jobs[0]
    transform_panel(job, panel, 0, job.filters + panel * job.plan.points**2 * job.plan.filter_step, scratch)

"""Between a layer's weights and their transformed panels, in both directions."""

from typing import Any, NamedTuple

from plainnet.kernels.jit import helper, kernel
from plainnet.kernels.microkernels import Grid, transpose
from plainnet.kernels.products import Prefetch
from plainnet.kernels.quantise import QuantiseJob, pairs_in
from plainnet.kernels.simd import Floats, call
from plainnet.kernels.target import LANES, PANEL
from plainnet.kernels.tiles import RUN, SQUARE, SQUARES, Plan, panel_width, positions
from plainnet.kernels.transforms import FromGrid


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
    first_panel: int
    first_input: int
    """Those with which `filters` begins."""


@helper
def runs_in(plan: Plan) -> tuple[int, int]:
    """The input channels in a task of `prepare_filters`, and how many such tasks a panel has."""
    length = min(plan.span, RUN)
    return length, -(-plan.inputs // length)


@kernel(FiltersJob)
def prepare_filters(jobs: Any, task: int, scratch: Floats) -> None:
    plan, weights, backward, start, first_panel, first_input = jobs[0]
    length, runs = runs_in(plan)
    panel, run = divmod(task, runs)
    first = run * length
    channels = min(length, plan.inputs - first)
    filters = start + (panel - first_panel) * plan.points**2 * plan.filter_step
    floats = scratch + SQUARES
    floats_step = (RUN + 1) * LANES
    for lane in range(0, panel_width(plan, panel), LANES):
        for channel in range(0, channels, LANES):
            source = gather_square(plan, weights, backward, panel * PANEL + lane, first + channel, scratch)
            if plan.quantised:
                target = positions(plan, floats + channel * LANES, floats_step, LANES)
                count = LANES
            else:
                corner = filters + ((first + channel - first_input) * PANEL + lane)
                target = positions(plan, corner, plan.filter_step, PANEL)
                count = min(LANES, channels - channel)
            call(plan.transform_filter, FromGrid(source, target), count, scratch)
        if plan.quantised:
            pairs = Grid(filters + (run * (RUN // 2 + 1) * PANEL + lane), PANEL, 0, plan.filter_step)
            padded = -(-channels // LANES) * LANES
            job = QuantiseJob(Grid(floats, LANES, 0, floats_step), pairs, padded, pairs_in(channels), 1)
            call(plan.quantise_lanes, job, plan.points**2, scratch)


@helper
def next_span(job: FiltersJob, panel: int, start: int) -> Prefetch:
    """The weights that `prepare_filters` will read for the span at `start`."""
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
    return Prefetch(corner, channels * cells, row, 0 if weights.channels_last else filters)


@helper
def restore_panel(plan: Plan, sums: Floats, panel: int, gradient: Weights, staging: Floats) -> None:
    """The transpose of `prepare_filters`."""
    for lane in range(0, panel_width(plan, panel), LANES):
        for first_input in range(0, plan.inputs, LANES):
            start, run_step, tap, channel = filter_square(plan, gradient, panel * PANEL + lane, first_input)
            source = positions(plan, sums + (first_input * PANEL + lane), plan.filter_step, PANEL)
            target = Grid(staging, plan.taps * tap, tap, channel)
            call(plan.transform_filter, FromGrid(source, target), min(LANES, plan.inputs - first_input), staging)
            for run in range(plan.taps**2):
                transpose(staging + run * SQUARE, LANES, start + run * run_step, gradient.channels * plan.taps**2)

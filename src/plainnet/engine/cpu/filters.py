"""Between a layer's weights and their transformed panels, in both directions."""

from typing import Any, NamedTuple

from plainnet.engine.cpu.jit import helper, kernel
from plainnet.engine.cpu.microkernels import Grid, transform, transpose
from plainnet.engine.cpu.simd import Floats
from plainnet.engine.cpu.target import LANES, PANEL
from plainnet.engine.cpu.tiles import Plan, panel_width, positions

transform_filter = transform(lambda scheme: scheme.filter, Grid)
transform_filter_gradient = transform(lambda scheme: scheme.filter.T, Grid)

SQUARE = LANES * LANES
STAGING = 18 * SQUARE
"""Floats at the start of each thread's scratch, for one tile or two copies of LANES x LANES filters."""


class Weights(NamedTuple):
    """A layer's weights, (filters, channels, 3, 3), with both counts padded to whole vectors."""

    data: Floats
    channels: int
    channels_last: int


@helper
def filter_square(weights: Weights, first_filter: int, first_channel: int) -> tuple[Floats, int, int, int]:
    """Where LANES x LANES filters start, the step between their nine runs of LANES floats, and the steps between
    taps and between channels once each run has been transposed."""
    start = weights.data + first_filter * weights.channels * 9
    if weights.channels_last:
        return start + first_channel, weights.channels, SQUARE, LANES
    return start + first_channel * 9, LANES, LANES, 9 * LANES


@helper
def transform_panel(plan: Plan, weights: Weights, backward: int, panel: int, filters: Floats, staging: Floats) -> None:
    """One panel of filters. For the data gradient (`backward`) they are rotated, and inputs and outputs swap."""
    width = panel_width(plan, panel)
    for first_input in range(0, plan.inputs, LANES):
        for lane in range(0, width, LANES):
            first_output = panel * PANEL + lane
            corner = (first_input, first_output) if backward else (first_output, first_input)
            start, run_step, tap, channel = filter_square(weights, *corner)
            for run in range(9):
                transpose(start + run * run_step, weights.channels * 9, staging + run * SQUARE, LANES)
            source = Grid(staging, 3 * tap, tap, channel)
            if backward:
                for index in range(9):
                    transpose(staging + index * tap, channel, staging + (17 - index) * SQUARE, LANES)
                source = Grid(staging + 9 * SQUARE, 3 * SQUARE, SQUARE, LANES)
            target = positions(plan, filters + (first_input * PANEL + lane), plan.filter_step, PANEL)
            transform_filter(plan.scheme, source, target, min(LANES, plan.inputs - first_input))


@helper
def restore_panel(plan: Plan, sums: Floats, panel: int, gradient: Weights, staging: Floats) -> None:
    """The transpose of `transform_panel`."""
    width = panel_width(plan, panel)
    for first_input in range(0, plan.inputs, LANES):
        for lane in range(0, width, LANES):
            start, run_step, tap, channel = filter_square(gradient, panel * PANEL + lane, first_input)
            source = positions(plan, sums + (first_input * PANEL + lane), plan.filter_step, PANEL)
            target = Grid(staging, 3 * tap, tap, channel)
            transform_filter_gradient(plan.scheme, source, target, min(LANES, plan.inputs - first_input))
            for run in range(9):
                transpose(staging + run * SQUARE, LANES, start + run * run_step, gradient.channels * 9)


class FiltersJob(NamedTuple):
    plan: Plan
    weights: Weights
    backward: int
    filters: Floats


@kernel(FiltersJob)
def prepare_filters(jobs: Any, panel: int, scratch: Floats) -> None:
    plan, weights, backward, filters = jobs[0]
    transform_panel(plan, weights, backward, panel, filters + panel * plan.points**2 * plan.filter_step, scratch)

"""Winograd convolution: transform, multiply, transform back.

convolve     Y  = A^T [sum over channels of (G W G^T) * (B^T X B)] A
correlate    dW = G^T [sum over tiles of (A dY A^T) * (B^T X B)] G
"""

from typing import Any, NamedTuple

from plainnet.engine.cpu.filters import STAGING, FiltersJob, Weights, restore_panel, transform_panel
from plainnet.engine.cpu.jit import helper, kernel
from plainnet.engine.cpu.microkernels import Grid, Window, transform
from plainnet.engine.cpu.pointwise_kernels import Finish, Maps, finish_pixel, pixel
from plainnet.engine.cpu.products import errands_for, multiply
from plainnet.engine.cpu.simd import Floats, load, store
from plainnet.engine.cpu.target import LANES, PANEL
from plainnet.engine.cpu.tiles import PatchesJob, Plan, locate, panel_width, patches_of, positions, share, window

transform_output = transform(lambda scheme: scheme.output, Grid)
transform_output_gradient = transform(lambda scheme: scheme.output.T, Window)


class ConvolveJob(NamedTuple):
    """Patches or filters that are not ready are transformed by the task that needs them. Never both."""

    source: PatchesJob
    patches_ready: int
    layer: FiltersJob
    filters_ready: int
    finish: Finish
    y: Maps


@helper
def finish_tile(job: ConvolveJob, tile: int, panel: int, products: Floats, staging: Floats) -> None:
    plan, y, window = job.source.plan, job.y, job.finish.window
    width, line = panel_width(plan, panel), plan.side * PANEL
    source = positions(plan, products, plan.product_step, LANES)
    transform_output(plan.scheme, source, Grid(staging, line, PANEL, LANES), width // LANES)
    image, top, left = locate(plan, tile)
    top, left, side = top // window, left // window, plan.side // window
    for row in range(min(side, y.height - top)):
        for column in range(min(side, y.width - left)):
            z, target = staging + (row * line + column * PANEL) * window, pixel(y, image, top + row, left + column)
            finish_pixel(job.finish, panel * PANEL, width, z, line, PANEL, target + panel * PANEL)


@kernel(ConvolveJob)
def convolve(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    plan, layer = job.source.plan, job.layer
    products = scratch + STAGING
    own = products + plan.points**2 * plan.product_step
    _, blocks, panels = share(plan, task)
    if not job.filters_ready:
        transform_panel(plan, layer.weights, layer.backward, panels.start, own, scratch)
    for block in blocks:
        patches, first, count = patches_of(job.source, job.patches_ready, block, own)
        for panel in panels:
            start = layer.filters + panel * plan.points**2 * plan.filter_step if job.filters_ready else own
            left, filters = Grid(patches, plan.patch_row, 1, plan.patch_step), Grid(start, PANEL, 1, plan.filter_step)
            shape = (count, plan.inputs, panel_width(plan, panel))
            errands = errands_for(plan, job.source.x, job.y, block, panel, patches, start)
            multiply(plan, shape, left, filters, Grid(products, PANEL, 1, plan.product_step), False, errands)
            for index in range(count):
                finish_tile(job, first + index, panel, products + index * PANEL, scratch)


class GradientSums(NamedTuple):
    plan: Plan
    sums: Floats
    """(part, panel, position, input channel, PANEL): the transformed gradient from each part of the tiles."""
    parts: int
    gradient: Weights


class CorrelateJob(NamedTuple):
    """With patches ready, a task sums one panel over all tiles and finishes it. Otherwise it sums one part."""

    source: PatchesJob
    patches_ready: int
    dz: Maps
    result: GradientSums


@kernel(CorrelateJob)
def correlate(jobs: Any, task: int, scratch: Floats) -> None:
    job = jobs[0]
    plan = job.source.plan
    panel_size = plan.points**2 * plan.filter_step
    gradients = scratch + STAGING
    own = gradients + plan.points**2 * plan.product_step
    part, blocks, panels = share(plan, task)
    for block in blocks:
        patches, first, count = patches_of(job.source, job.patches_ready, block, own)
        for panel in panels:
            width = panel_width(plan, panel)
            for index in range(count):
                target = positions(plan, gradients + index * PANEL, plan.product_step, LANES)
                source = window(plan, job.dz, first + index, 0, panel * PANEL)
                transform_output_gradient(plan.scheme, source, target, width // LANES)
            start = own if job.patches_ready else job.result.sums + (part * len(panels) + panel) * panel_size
            left, sums = Grid(patches, 1, plan.patch_row, plan.patch_step), Grid(start, PANEL, 1, plan.filter_step)
            right = Grid(gradients, PANEL, 1, plan.product_step)
            errands = errands_for(plan, job.source.x, job.dz, block, panel, patches, start)
            multiply(plan, (plan.inputs, count, width), left, right, sums, block > blocks.start, errands)
    if job.patches_ready:
        restore_panel(plan, own, panels.start, job.result.gradient, scratch)


@kernel(GradientSums)
def gather_gradient(jobs: Any, panel: int, scratch: Floats) -> None:
    """Add up the parts, always in the same order, and transform back."""
    plan, sums, parts, gradient = jobs[0]
    panel_size = plan.points**2 * plan.filter_step
    total = sums + panel * panel_size
    for part in range(1, parts):
        other = total + part * plan.panels_per_task * panel_size
        for index in range(0, panel_size, LANES):
            store(total + index, load(total + index) + load(other + index))
    restore_panel(plan, total, panel, gradient, scratch)

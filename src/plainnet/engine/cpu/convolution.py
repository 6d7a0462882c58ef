"""Launch the Winograd kernels. Maps are (images, height, width, channels padded to whole vectors)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.engine.cpu import threads
from plainnet.engine.cpu import winograd_kernels as kernels
from plainnet.engine.cpu.balance import Balanced, balance
from plainnet.engine.cpu.filters import FiltersJob, Weights, prepare_filters
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.cpu.planning import Problem, ceil_divide, make_plan
from plainnet.engine.cpu.pointwise import epilogue_forward, maps, padded, unchanged
from plainnet.engine.cpu.pointwise_kernels import Epilogue, Maps
from plainnet.engine.cpu.target import LANES, PANEL, ROWS
from plainnet.engine.cpu.tiles import PatchesJob, Plan, prepare_patches, quantise_patches
from plainnet.engine.steps import Block


def _panels(plan: Plan) -> int:
    return ceil_divide(plan.outputs, PANEL)


def _tasks(plan: Plan) -> int:
    return ceil_divide(plan.tiles, plan.block * plan.blocks_per_task) * _panels(plan) // plan.panels_per_task


def _scratch_size(plan: Plan) -> int:
    own_step = plan.filter_step if plan.by_filters else plan.patch_step
    return plan.staging + plan.points**2 * (plan.product_step + own_step)


def _group(tensor: Tensor, first_channel: int) -> Maps:
    return maps(tensor)._replace(data=tensor[..., first_channel:]) if first_channel else maps(tensor)


def _weights(weight: Tensor) -> Weights:
    filters, channels = weight.shape[:2]
    if filters % LANES or channels % LANES:
        weight = F.pad(weight, (0, 0, 0, 0, 0, -channels % LANES, 0, -filters % LANES))
    channels_last = weight.is_contiguous(memory_format=torch.channels_last)
    return Weights(weight if channels_last else weight.contiguous(), weight.shape[1], channels_last)


def _patches(plan: Plan, x: Maps, workspace: Workspace) -> PatchesJob:
    if not plan.by_filters:
        return PatchesJob(plan, x, None)
    blocks = ceil_divide(plan.tiles, plan.block)
    job = PatchesJob(plan, x, workspace.empty(blocks, plan.points**2, plan.patch_step))
    threads.run(prepare_patches, job, ceil_divide(plan.tiles, ROWS), workspace, plan.staging)
    if plan.quantised and plan.summing:
        threads.run(quantise_patches, job, blocks * plan.points**2, workspace)
    return job


def _transformed(plan: Plan, weight: Tensor, backward: bool, workspace: Workspace) -> Tensor:
    filters = workspace.empty(_panels(plan), plan.points**2, plan.filter_step)
    job = FiltersJob(plan, _weights(weight), backward, filters)
    threads.run(prepare_filters, job, _panels(plan), workspace, plan.staging)
    return filters


def _filters(plan: Plan, weight: Tensor, group: int, backward: bool, resources: Resources) -> FiltersJob:
    workspace = resources.workspace
    prepared = resources.prepared
    if plan.by_filters and prepared is None:
        return FiltersJob(plan, _weights(weight), backward, None)
    if prepared is None:
        return FiltersJob(plan, Weights(None, 0, 0), backward, _transformed(plan, weight, backward, workspace))
    if (key := (plan.scheme, plan.quantised, group, backward)) not in prepared:
        prepared[key] = _transformed(plan, weight, backward, Workspace())
    return FiltersJob(plan, Weights(None, 0, 0), backward, prepared[key])


def _balanced(block: Block, backward: bool, prepared: dict[Any, Any] | None) -> Balanced | None:
    if prepared is None:
        return balance(block.weight, block.groups, backward)
    if (key := ("balanced", backward)) not in prepared:
        prepared[key] = balance(block.weight, block.groups, backward)
    return prepared[key]


def convolve(
    x: Tensor,
    block: Block,
    resources: Resources,
    epilogue: Epilogue | None = None,
    tracked: bool = True,
    backward: bool = False,
) -> Tensor:
    """Convolve, then the `epilogue`. With `backward`, take the output's gradient for `x` and return the input's."""
    (outputs, inputs, taps, _) = block.weight.shape
    padding = block.padding
    outputs //= block.groups
    if backward:
        outputs, inputs, padding = inputs, outputs, taps - 1 - padding
    epilogue = epilogue or unchanged(outputs * block.groups)
    workspace = resources.workspace
    images, height, width, _ = x.shape
    height = height + 2 * padding - taps + 1
    width = width + 2 * padding - taps + 1
    manner = "training" if tracked else "inference", resources.prepared is not None, resources.precision
    shape = images, height, width, inputs, outputs, taps, padding, epilogue.window > 1
    problem = Problem(*shape, *manner, torch.get_num_threads())  # type: ignore[arg-type]
    plan = make_plan(problem)
    weights = block.weight
    if plan.quantised:
        if (balanced := _balanced(block, backward, resources.prepared)) is None:
            plan = make_plan(problem._replace(precision="exact"))
        elif balanced.rescale is not None:
            x = epilogue_forward(x, balanced.rescale, workspace)
            weights = balanced.weight
    y = workspace.empty(images, height // epilogue.window, width // epilogue.window, plan.outputs * block.groups)
    for group, weight in enumerate(weights.chunk(block.groups) if block.groups > 1 else [weights]):
        layer = _filters(plan, weight, group, backward, resources)
        first = group * outputs
        source = _patches(plan, _group(x, group * inputs), workspace)
        job = kernels.ConvolveJob(source, layer, layer.filters is not None, epilogue, first, maps(y))
        threads.run(kernels.convolve, job, _tasks(plan), workspace, _scratch_size(plan))
    return y


def filter_gradient(x: Tensor, dz: Tensor, block: Block, resources: Resources) -> Tensor:
    """The gradient of the weight, in its layout, from the input `x` and the output's gradient `dz`."""
    weight = block.weight
    workspace = resources.workspace
    (images, height, width, _) = dz.shape
    filters, inputs, taps, _ = weight.shape
    shape = images, height, width, inputs, filters // block.groups, taps, block.padding, False
    plan = make_plan(Problem(*shape, "filter gradient", False, resources.precision, torch.get_num_threads()))
    channels_last = not weight.is_contiguous()
    parts = _tasks(plan)
    if channels_last:
        gradient = workspace.empty(padded(filters), taps, taps, padded(inputs)).permute(0, 3, 1, 2)
    else:
        gradient = workspace.empty(padded(filters), padded(inputs), taps, taps)
    sums = None if plan.by_filters else workspace.empty(parts, _panels(plan), plan.points**2, plan.filter_step)
    for group, own in enumerate(gradient.chunk(block.groups)):
        result = kernels.GradientSums(plan, sums, parts, Weights(own, padded(inputs), channels_last))
        source = _patches(plan, _group(x, group * inputs), workspace)
        job = kernels.CorrelateJob(source, _group(dz, group * plan.outputs), result)
        threads.run(kernels.correlate, job, parts, workspace, _scratch_size(plan))
        if not plan.by_filters:
            threads.run(kernels.gather_gradient, result, _panels(plan), workspace, plan.staging)
    return gradient if gradient.shape == weight.shape else gradient[:filters, :inputs].clone()

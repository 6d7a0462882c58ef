"""Launch the Winograd kernels. Maps are (images, height, width, channels padded to whole vectors)."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.balance import Balanced, balance
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.cpu.planning import Problem, ceil_divide, make_plan
from plainnet.engine.cpu.pointwise import adding, epilogue_forward, maps, padded, unchanged
from plainnet.engine.cpu.threads import Launch
from plainnet.engine.steps import Block
from plainnet.kernels import winograd as kernels
from plainnet.kernels.filters import FiltersJob, Weights, prepare_filters, runs_in
from plainnet.kernels.finish import Output, finish_tiles
from plainnet.kernels.norm import MOMENTS
from plainnet.kernels.pointwise import Epilogue, Maps
from plainnet.kernels.target import LANES, PANEL
from plainnet.kernels.tiles import PatchesJob, Plan, prepare_patches

_NO_WEIGHTS = Weights(None, 0, 0)


class Stages(NamedTuple):
    """Launches that are yet to run. Those of one stage do not depend on each other."""

    before: list[Launch]
    products: list[Launch]
    after: list[Launch]


def _run(all_stages: Iterable[Stages], workspace: Workspace) -> None:
    for stage in zip(*all_stages, strict=True):
        threads.run_together([launch for launches in stage for launch in launches], workspace)


def _panels(plan: Plan) -> int:
    return ceil_divide(plan.outputs, PANEL)


def _parts(plan: Plan) -> int:
    return ceil_divide(plan.tiles, plan.block * plan.blocks_per_task)


def _products(kernel: Any, job: Any, plan: Plan) -> Launch:
    own_patches = 0 if plan.shares_patches else plan.patch_step
    own_filters = 0 if plan.shares_filters else plan.panels_per_task * plan.filter_step
    scratch_size = plan.staging + plan.points**2 * (plan.product_step + own_patches + own_filters)
    return Launch(kernel, job, _parts(plan) * _panels(plan) // plan.panels_per_task, scratch_size)


def _group(tensor: Tensor, first_channel: int) -> Maps:
    return maps(tensor)._replace(data=tensor[..., first_channel:]) if first_channel else maps(tensor)


def _weights(weight: Tensor) -> Weights:
    filters, channels = weight.shape[:2]
    if filters % LANES or channels % LANES:
        weight = F.pad(weight, (0, 0, 0, 0, 0, -channels % LANES, 0, -filters % LANES))
    channels_last = weight.is_contiguous(memory_format=torch.channels_last)
    return Weights(weight if channels_last else weight.contiguous(), weight.shape[1], channels_last)


def _patches(plan: Plan, x: Maps, workspace: Workspace, stages: Stages) -> PatchesJob:
    if not plan.shares_patches:
        return PatchesJob(plan, x, None, 0)
    job = PatchesJob(plan, x, workspace.empty(ceil_divide(plan.tiles, plan.block), plan.points**2, plan.patch_step), 0)
    pieces = ceil_divide(plan.tiles, plan.piece_tiles) * ceil_divide(plan.inputs, plan.piece_channels)
    stages.before.append(Launch(prepare_patches, job, pieces, plan.staging))
    return job


def _transforming(plan: Plan, weight: Tensor, backward: bool, workspace: Workspace) -> tuple[Tensor, Launch]:
    filters = workspace.empty(_panels(plan), plan.points**2, plan.filter_step)
    job = FiltersJob(plan, _weights(weight), backward, filters, 0, 0)
    return filters, Launch(prepare_filters, job, _panels(plan) * runs_in.py_func(plan)[1], plan.staging)  # type: ignore[attr-defined]


def _filters(plan: Plan, weight: Tensor, group: int, backward: bool, resources: Resources, stages: Stages) -> Any:
    """Transformed, if tasks share them."""
    workspace, _, prepared, _ = resources
    if not plan.shares_filters:
        return None
    if prepared is None:
        filters, launch = _transforming(plan, weight, backward, workspace)
        stages.before.append(launch)
        return filters
    if (key := (plan.scheme, plan.quantised, group, backward)) not in prepared:
        filters, launch = _transforming(plan, weight, backward, Workspace())
        threads.run_now([launch], workspace)
        prepared[key] = filters
    return prepared[key]


def _balanced(block: Block, backward: bool, resources: Resources) -> Balanced | None:
    kept = {} if resources.prepared is None else resources.prepared
    if (key := ("balanced", backward)) not in kept:
        kept[key] = balance(block, backward, resources)
    return kept[key]


def convolve(x: Tensor, block: Block, resources: Resources, epilogue: Epilogue | None, tracked: bool) -> Tensor:
    """Convolve, then any `epilogue`."""
    output, stages = _convolving(x, block, resources, epilogue, tracked)
    _run([stages], resources.workspace)
    return output.y.data


def convolve_and_measure(x: Tensor, block: Block, resources: Resources) -> tuple[Tensor, Tensor]:
    """With the moments of each block of the output."""
    output, stages = _convolving(x, block, resources, measured=True)
    _run([stages], resources.workspace)
    return output.y.data, output.moments


def gradients(
    x: Tensor, dz: Tensor, block: Block, resources: Resources, needs_x: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Of the input, and of the weight in its layout but padded. The filter gradient's long tasks start first."""
    dw, for_weight = _correlating(x, dz, block, resources) if needs_weight else (None, None)
    dx, for_x = _convolving(dz, block, resources, backward=True) if needs_x else (None, None)
    _run(filter(None, [for_weight, for_x]), resources.workspace)
    return dx and dx.y.data, dw


def _convolving(
    x: Tensor,
    block: Block,
    resources: Resources,
    epilogue: Epilogue | None = None,
    tracked: bool = True,
    backward: bool = False,
    measured: bool = False,
) -> tuple[Output, Stages]:
    """With `backward`, this takes the output's gradient for `x` and gives the input's."""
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
        if (balanced := _balanced(block, backward, resources)) is None:
            plan = make_plan(problem._replace(precision="exact"))
        elif balanced.rescale is not None:
            x = epilogue_forward(x, balanced.rescale, workspace)
            weights = balanced.weight
    channels = plan.outputs * block.groups
    y = maps(workspace.empty(images, height // epilogue.window, width // epilogue.window, channels))
    moments = workspace.empty(ceil_divide(plan.tiles, plan.block), MOMENTS, channels) if measured else None
    stages = Stages([], [], [])
    for group, weight in enumerate(weights.chunk(block.groups) if block.groups > 1 else [weights]):
        source = _patches(plan, _group(x, group * inputs), workspace, stages)
        filters = _filters(plan, weight, group, backward, resources, stages)
        layer = _weights(weight) if filters is None else _NO_WEIGHTS
        output = Output(y, group * outputs, epilogue, moments)
        job = kernels.ConvolveJob(source, layer, backward, filters, finish_tiles.address, output)
        stages.products.append(_products(kernels.convolve, job, plan))
    return output, stages


def _correlating(x: Tensor, dz: Tensor, block: Block, resources: Resources) -> tuple[Tensor, Stages]:
    workspace = resources.workspace
    images, height, width, _ = dz.shape
    filters, inputs, taps, _ = block.weight.shape
    shape = images, height, width, inputs, filters // block.groups, taps, block.padding, False
    plan = make_plan(Problem(*shape, "filter gradient", False, resources.precision, 1))
    channels_last = not block.weight.is_contiguous()
    if channels_last:
        gradient = workspace.empty(padded(filters), taps, taps, padded(inputs)).permute(0, 3, 1, 2)
    else:
        gradient = workspace.empty(padded(filters), padded(inputs), taps, taps)
    stages = Stages([], [], [])
    size = gradient.numel() // block.groups
    for group, total in enumerate(gradient.chunk(block.groups) if block.groups > 1 else [gradient]):
        parts = total
        if (count := _parts(plan)) > 1:
            parts = workspace.empty(count, size)
            stages.after.append(adding(parts, total))
        source = _patches(plan, _group(x, group * inputs), workspace, stages)
        layer = Weights(parts, padded(inputs), channels_last)
        job = kernels.CorrelateJob(source, _group(dz, group * plan.outputs), layer, size)
        stages.products.append(_products(kernels.correlate, job, plan))
    return gradient, stages

"""Local response normalisation and max pooling as differentiable operations on the kernels' layout."""

import math
from typing import Any

import torch
from torch import Tensor

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.memory import Resources
from plainnet.engine.cpu.pointwise import maps
from plainnet.engine.gradients import gradients_by_pytorch, needs_pytorch
from plainnet.engine.steps import MaxPool, ResponseNorm
from plainnet.kernels import neighbourhood as kernels
from plainnet.kernels.target import LANES
from plainnet.kernels.ties import may_be_quantised


def normalise(x: Tensor, dy: Tensor | None, step: ResponseNorm, resources: Resources) -> Tensor:
    workspace = resources.workspace
    pixels = math.prod(x.shape[:3])
    channels = x.shape[3]
    out = workspace.empty(*x.shape)
    constants = workspace.keep(x.new_tensor([step.k, step.alpha / step.size]))
    job = kernels.NormaliseJob(x, dy, out, dy is not None, pixels, channels, step.size // 2, constants)
    scratch_size = 2 * kernels.PIXELS_PER_TASK * (channels + LANES) + LANES
    threads.run(kernels.normalise_responses, job, math.ceil(pixels / kernels.PIXELS_PER_TASK), workspace, scratch_size)
    return out


def pool(x: Tensor, dy: Tensor | None, step: MaxPool, resources: Resources) -> Tensor:
    workspace = resources.workspace
    quantised = may_be_quantised(resources.precision, x.shape[3])
    images, height, width, channels = x.shape
    y = workspace.empty(images, step.side_after(height), step.side_after(width), channels) if dy is None else dy
    dx = x if dy is None else workspace.empty(*x.shape)
    rows = y.shape[1] if dy is not None and step.side > step.stride else 1
    window = step.side, step.stride, step.padding
    job = kernels.PoolJob(maps(x), maps(y), maps(dx), dy is not None, *window, quantised, rows)
    threads.run(kernels.pool_image, job, images * y.shape[1] // rows, workspace, 2 * channels)
    return y if dy is None else dx


class Neighbourhood(torch.autograd.Function):
    """`launch(x, dy, step, resources)` gives the output, or given its gradient `dy`, the gradient of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, launch: Any, step: ResponseNorm | MaxPool, resources: Resources) -> Tensor:
        ctx.arguments = launch, step, resources
        ctx.save_for_backward(x)
        return launch(x, None, step, resources)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        (x,) = ctx.saved_tensors
        launch, step, resources = ctx.arguments
        if not needs_pytorch(dy):
            return launch(x, dy.contiguous(), step, resources), None, None, None

        def repeat(maps: Tensor) -> Tensor:
            return step.in_pytorch(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

        return gradients_by_pytorch([True], repeat, [x], dy)[0], None, None, None

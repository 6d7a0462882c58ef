"""Launch the kernels for batch norm, activations and pooling."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.memory import Workspace
from plainnet.kernels import pointwise as kernels
from plainnet.kernels.constants import LINEAR
from plainnet.kernels.pointwise import Epilogue, EpilogueJob, Maps
from plainnet.kernels.target import LANES

_VALUES_PER_TASK = 1 << 14  # few enough for many tasks, and for float32 sums to stay accurate


def padded(channels: int) -> int:
    return channels + -channels % LANES


def maps(tensor: Tensor) -> Maps:
    _, height, width, channels = tensor.shape
    return Maps(tensor, height, width, channels)


def scaling(scales: Tensor) -> Epilogue:
    table = scales.new_zeros(4, padded(len(scales)))
    table[1, : len(scales)] = scales
    return Epilogue(table, table.shape[1], LINEAR, window=1)


@cache  # never dropped, as recorded kernels hold the addresses
def unchanged(channels: int) -> Epilogue:
    return scaling(torch.ones(channels, dtype=torch.float32, device="cpu"))


def _job(z: Tensor, y: Tensor, epilogue: Epilogue) -> tuple[EpilogueJob, int]:
    images, height, width, channels = y.shape
    lines = images * height
    lines_per_task = math.ceil(_VALUES_PER_TASK / (width * channels * epilogue.window**2))
    return EpilogueJob(maps(z), maps(y), epilogue, lines, lines_per_task), math.ceil(lines / lines_per_task)


def epilogue_forward(z: Tensor, epilogue: Epilogue, workspace: Workspace, quantised: bool = False) -> Tensor:
    """With a pool, this also restores the ties in `z`."""
    images, height, width, channels = z.shape
    y = workspace.empty(images, height // epilogue.window, width // epilogue.window, channels)
    job, tasks = _job(z, y, epilogue)
    threads.run(kernels.epilogue_forward, kernels.ForwardJob(job, quantised), tasks, workspace)
    return y


def sum_gradients(z: Tensor, dy: Tensor, epilogue: Epilogue, workspace: Workspace) -> Tensor:
    """(tasks, 2, channels): the sums of g and of g * (z - centre), g being the gradient of the normalised z."""
    job, tasks = _job(z, dy, epilogue)
    sums = workspace.empty(tasks, 2, z.shape[3])
    threads.run(kernels.sum_gradients, kernels.SumsJob(job, sums), tasks, workspace)
    return sums


def epilogue_backward(
    z: Tensor, dy: Tensor, epilogue: Epilogue, line: Tensor | None, workspace: Workspace
) -> tuple[Tensor, Any]:
    """The gradient of `z`. Batch statistics add a straight `line` in z - centre to it; otherwise the sums come too."""
    job, tasks = _job(z, dy, epilogue)
    dz = workspace.empty(*z.shape)
    sums = workspace.empty(tasks, 2, z.shape[3]) if line is None else None
    threads.run(kernels.epilogue_backward, kernels.BackwardJob(job, sums, maps(dz), line), tasks, workspace)
    return dz, sums


def adding(parts: Tensor, total: Tensor) -> threads.Launch:
    """`total` is the memory of each of two or more `parts`, summed."""
    size = total.numel()
    job = kernels.PartsJob(parts, parts.shape[0], size, total)
    return threads.Launch(kernels.add_parts, job, math.ceil(size / kernels.VALUES_PER_SUM))

"""Launch the kernels for batch norm, ReLU and pooling. Arithmetic on whole channels is done here, in float64."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainnet.engine.cpu import pointwise_kernels as kernels
from plainnet.engine.cpu import threads
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.pointwise_kernels import Epilogue, EpilogueJob, Maps
from plainnet.engine.cpu.target import LANES

_PIXELS_PER_TASK = 512  # few enough to stay in the cache, and for float32 sums to stay accurate


def padded(channels: int) -> int:
    return channels + -channels % LANES


def maps(tensor: Tensor) -> Maps:
    return Maps(tensor, *tensor.shape[1:])


def per_channel(*rows: np.ndarray) -> tuple[Tensor, ...]:
    """Float32 copies, padded with zeros to whole vectors."""
    table = np.zeros((len(rows), padded(len(rows[0]))), np.float32)
    table[:, : len(rows[0])] = rows
    return tuple(map(torch.from_numpy, table))


@cache  # never dropped, as recorded kernels hold the addresses
def unchanged(channels: int) -> Epilogue:
    zeros, ones = per_channel(np.zeros(channels), np.ones(channels))
    return Epilogue(zeros, ones, zeros, relu=False, window=1)


def mean_and_variance(z: Tensor, workspace: Workspace) -> tuple[np.ndarray, np.ndarray]:
    """Of each channel, over the whole batch. The variance is the biased one."""
    pixels = math.prod(z.shape[:3])
    channels = z.shape[3]
    counts = np.diff([*range(0, pixels, _PIXELS_PER_TASK), pixels])
    moments = workspace.empty(len(counts), 3, channels)
    job = kernels.MomentsJob(z, pixels, channels, _PIXELS_PER_TASK, moments)
    threads.run(kernels.measure_moments, job, len(counts), workspace)
    rough, total, squares = moments.numpy().astype(np.float64).transpose(1, 0, 2)
    mean = (counts[:, None] * rough + total).sum(0) / pixels
    gap = rough - mean
    return mean, (squares + gap * (2 * total + counts[:, None] * gap)).sum(0) / pixels


def _job(z: Tensor, y: Tensor, epilogue: Epilogue) -> tuple[EpilogueJob, int]:
    lines = y.shape[0] * y.shape[1]
    lines_per_task = math.ceil(_PIXELS_PER_TASK / y.shape[2])
    return EpilogueJob(maps(z), maps(y), epilogue, lines, lines_per_task), math.ceil(lines / lines_per_task)


def epilogue_forward(z: Tensor, epilogue: Epilogue, workspace: Workspace, quantised: bool = False) -> Tensor:
    """With a pool, this also restores the ties in `z`."""
    images, height, width, channels = z.shape
    y = workspace.empty(images, height // epilogue.window, width // epilogue.window, channels)
    job, tasks = _job(z, y, epilogue)
    threads.run(kernels.epilogue_forward, kernels.ForwardJob(job, quantised), tasks, workspace)
    return y


def sum_gradients(z: Tensor, dy: Tensor, epilogue: Epilogue, workspace: Workspace) -> Tensor:
    """(tasks, 2, channels): the sums of g and of g * (z - centre), g being the gradient before ReLU and pooling."""
    job, tasks = _job(z, dy, epilogue)
    sums = workspace.empty(tasks, 2, z.shape[3])
    threads.run(kernels.sum_gradients, kernels.SumsJob(job, sums), tasks, workspace)
    return sums


def epilogue_backward(
    z: Tensor, dy: Tensor, epilogue: Epilogue, slope_and_offset: tuple[Tensor, ...] | None, workspace: Workspace
) -> tuple[Tensor, Any]:
    """The gradient of `z`. Batch statistics add a straight line in z - centre to it; otherwise the sums come too."""
    job, tasks = _job(z, dy, epilogue)
    dz = workspace.empty(*z.shape)
    sums = None if slope_and_offset else workspace.empty(tasks, 2, z.shape[3])
    slope, offset = slope_and_offset or (None, None)
    threads.run(
        kernels.epilogue_backward,
        kernels.BackwardJob(job, sums, maps(dz), sums is None, slope, offset),
        tasks,
        workspace,
    )
    return dz, sums

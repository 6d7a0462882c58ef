"""Launch the kernels for `engine.perceptual`. Each function returns its output, and how to find a gradient.

That is called with the output's gradient, the place of the input that it is for, the output, and the inputs.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from plainnet.engine.cpu import pointwise, threads
from plainnet.engine.cpu.memory import Workspace
from plainnet.kernels import perceptual as kernels
from plainnet.kernels.target import LANES

Outcome = tuple[Tensor, Callable[..., Tensor]]
_PIXELS_IN_A_SUM = 4096  # longer sums round more


def _pair(a: Tensor, b: Tensor) -> tuple[kernels.Pair, int]:
    """With the number of tasks."""
    images, channels, height, width = a.shape
    strips = math.ceil(height * width / kernels.PIXELS_PER_TASK)
    return kernels.Pair(a, b, a.stride(0), b.stride(0), height * width, channels), images * strips


def _new_maps(workspace: Workspace, images: int, channels: int, height: int, width: int) -> Tensor:
    """Not a view, so that autograd adds a second gradient into it and not into new memory."""
    return workspace.empty(images, height, width, channels).permute(0, 3, 1, 2).data


def unit_distance(workspace: Workspace, a: Tensor, b: Tensor, weights: Tensor) -> Outcome:
    pair, tasks = _pair(a, b)
    pixels = pair.pixels
    sums = workspace.empty(tasks, LANES)
    threads.run(
        kernels.unit_distances, kernels.DistanceJob(pair, weights, False, None, sums), tasks, workspace, a.shape[1]
    )

    def gradient(dy: Tensor, place: int, _: Tensor, a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
        out = _new_maps(workspace, *a.shape)
        job = kernels.DistanceJob(
            (_pair(b, a) if place else _pair(a, b))[0], weights, True, (dy / pixels).contiguous(), out
        )
        threads.run(kernels.unit_distances, job, tasks, workspace, a.shape[1])
        return out

    return sums.view(len(a), -1).sum(1) / pixels, gradient


def paired_moments(workspace: Workspace, a: Tensor, b: Tensor) -> Outcome:
    pair, tasks = _pair(a, b)
    pixels = pair.pixels
    sums = workspace.empty(len(a), tasks // len(a), 5, a.shape[1])
    threads.run(kernels.paired_sums, kernels.MomentsJob(pair, sums), tasks, workspace)
    ours, theirs, *squares = sums.sum(1, dtype=torch.float64).div_(pixels).unbind(1)
    variances = (square - mean**2 for square, mean in zip(squares, (ours, theirs, ours - theirs), strict=True))
    moments = [ours + a[..., 0, 0], theirs + b[..., 0, 0], *(variance.clamp(min=0) for variance in variances)]

    def gradient(dy: Tensor, place: int, moments: Tensor, a: Tensor, b: Tensor) -> Tensor:
        rows = [moments[place], moments[1 - place], dy[place] / pixels, 2 * dy[2 + place] / pixels, 2 * dy[4] / pixels]
        out = _new_maps(workspace, *a.shape)
        job = kernels.LinesJob((_pair(b, a) if place else _pair(a, b))[0], torch.stack(rows, 1), out)
        threads.run(kernels.moments_gradient, job, tasks, workspace)
        return out

    return torch.stack(moments).float(), gradient


def l2_pool(workspace: Workspace, x: Tensor) -> Outcome:
    def launch(x: Tensor, y: Tensor, dy: Tensor | None, out: Tensor) -> Tensor:
        dense = [each.contiguous(memory_format=torch.channels_last) for each in (x, y, y if dy is None else dy, out)]
        maps = [pointwise.maps(each.permute(0, 2, 3, 1)) for each in dense]
        job = kernels.EnergyJob(maps[0], maps[1], dy is not None, maps[2], maps[3])
        threads.run(kernels.pool_energy, job, len(out) * out.shape[2], workspace, x.shape[1])
        return out

    y = _new_maps(workspace, *x.shape[:2], *(math.ceil(side / 2) for side in x.shape[2:]))
    return launch(x, y, None, y), lambda dy, _, y, x: launch(x, y, dy, _new_maps(workspace, *x.shape))


def gram(workspace: Workspace, x: Tensor) -> Outcome:
    """Autograd would multiply twice for its gradient, and add the two."""
    values = x[0].numel()

    def rows_of(maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1, 2)

    def gradient(dy: Tensor, _: int, __: Tensor, x: Tensor) -> Tensor:
        out = _new_maps(workspace, *x.shape)
        torch.bmm(rows_of(x), (dy + dy.mT) / values, out=rows_of(out))
        return out

    products = x.new_zeros(len(x), x.shape[1], x.shape[1])
    for rows in rows_of(x).split(_PIXELS_IN_A_SUM, 1):
        products += rows.mT @ rows
    return products / values, gradient

"""What perceptual metrics do with maps (images, channels, height, width), each in one pass where the kernels can.

Each operation is written in PyTorch too. That serves other devices and types, and second derivatives.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.gradients import gradients_by_pytorch, needs_pytorch
from plainnet.engine.patterns import WIDEST_VECTOR, is_plain, pytorch_is_watching
from plainnet.kernels.constants import SHORTEST, SMALLEST_ENERGY, WINDOW


def widened(values: Tensor) -> Tensor:
    """Sums over a whole map overflow 16 bits."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def unit_distance(a: Tensor, b: Tensor, weights: Tensor, workspace: Workspace) -> Tensor:
    """For each image, the mean over pixels of the weighted squared differences, once each pixel has a length of one."""

    def in_pytorch(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
        ours, theirs = (x / (torch.linalg.vector_norm(x, dim=1, keepdim=True) + SHORTEST) for x in map(widened, (a, b)))
        return ((ours - theirs).square().mean((2, 3)) * weights).sum(1)

    return _run("unit_distance", in_pytorch, workspace, *torch.broadcast_tensors(a, b), weights)


def paired_moments(a: Tensor, b: Tensor, workspace: Workspace) -> Tensor:
    """(5, images, channels): each map's mean in a and in b, and its variance in a, in b and in a - b."""

    def in_pytorch(a: Tensor, b: Tensor) -> Tensor:
        ours = widened(a)
        theirs = widened(b)
        variances = (x.var((2, 3), correction=0) for x in (ours, theirs, ours - theirs))
        return torch.stack([ours.mean((2, 3)), theirs.mean((2, 3)), *variances])

    return _run("paired_moments", in_pytorch, workspace, *torch.broadcast_tensors(a, b))


def l2_pool(x: Tensor, workspace: Workspace) -> Tensor:
    """The root mean square under a 3x3 window, at a stride of 2."""

    def in_pytorch(x: Tensor) -> Tensor:
        energy = widened(x).square()
        line = energy.new_tensor(WINDOW)
        with torch.autocast(x.device.type, enabled=False):
            pooled = F.conv2d(energy, line.outer(line).expand(x.shape[1], 1, 3, 3), None, 2, 1, 1, x.shape[1])
        return (pooled + SMALLEST_ENERGY).sqrt()

    return _run("l2_pool", in_pytorch, workspace, x)


def gram(x: Tensor, workspace: Workspace) -> Tensor:
    """(images, channels, channels), divided by the channels x height x width values of one image."""

    def in_pytorch(x: Tensor) -> Tensor:
        rows = widened(x).flatten(2)
        with torch.autocast(x.device.type, enabled=False):
            return rows @ rows.mT / rows[0].numel()

    return _run("gram", in_pytorch, workspace, x)


def _run(name: str, in_pytorch: Callable[..., Tensor], workspace: Workspace, *inputs: Tensor) -> Tensor:
    if pytorch_is_watching() or not all(map(_suits_kernels, inputs)):
        return in_pytorch(*inputs)
    from plainnet.engine.cpu import perceptual  # late, as Numba is slow to load

    return _OnKernels.apply(getattr(perceptual, name), in_pytorch, workspace, *inputs)


def _suits_kernels(tensor: Tensor) -> bool:
    """Each image is channels last, in whole vectors. A vector of weights is not being trained."""
    if not is_plain(tensor) or tensor.ndim != 4:
        return is_plain(tensor) and tensor.is_contiguous() and not tensor.requires_grad
    return tensor.shape[1] % WIDEST_VECTOR == 0 and tensor[0].permute(1, 2, 0).is_contiguous()


class _OnKernels(torch.autograd.Function):
    """`operation(workspace, *inputs)` gives the output, and a function that finds an input's gradient."""

    @staticmethod
    def forward(ctx: Any, operation: Any, in_pytorch: Any, workspace: Workspace, *inputs: Tensor) -> Tensor:
        output, ctx.gradient = operation(workspace, *inputs)
        ctx.in_pytorch = in_pytorch
        ctx.save_for_backward(output, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        output, *inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad[3:]
        if needs_pytorch(dy):
            return None, None, None, *gradients_by_pytorch(needed, ctx.in_pytorch, inputs, dy)
        gradients = (ctx.gradient(dy, place, output, *inputs) if need else None for place, need in enumerate(needed))
        return None, None, None, *gradients

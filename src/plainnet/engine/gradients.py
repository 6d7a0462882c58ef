"""Gradients that the kernels cannot give come from doing the operation again in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def needs_pytorch(dy: Tensor) -> bool:
    """Second derivatives do, and so do batched gradients, which have no memory of their own."""
    return torch.is_grad_enabled() or type(dy) is not Tensor or dy.is_neg() or not torch._C._has_storage(dy)


def gradients_by_pytorch(
    needed: Sequence[bool], operation: Callable[..., Tensor], inputs: Sequence[Tensor | None], dy: Tensor
) -> list[Tensor | None]:
    """Of those `inputs` that are `needed`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Aliases, so that a weight which two layers share gets only this layer's part here.
        aliases: list[Any] = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        y = operation(*aliases)
    wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need]
    gradients = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(gradients) if need else None for need in needed]

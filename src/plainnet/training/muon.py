"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised, so every direction moves as far."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from plainnet.engine import cuda
from plainnet.training.symmetry import Twins

_A = 3.4445
_B = -4.7750
_C = 2.0315
_STEPS = 3


def orthogonalise(matrix: Tensor, in_blocks: bool = False) -> Tensor:
    """Push the singular values towards 1 with Newton-Schulz steps X <- (a + b XX^T + c (XX^T)^2) X.

    Every step multiplies X by a polynomial in XX^T, so the steps run on that small square and touch X just twice.
    A stack of matrices is done at once. With `in_blocks`, each is given as the blocks on its diagonal.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT, in_blocks).mT
    gram = matrix @ matrix.mT
    squared_norm = _diagonal(gram).float().sum((-2, -1) if in_blocks else -1, keepdim=True).clamp(min=1e-30)[..., None]
    gram /= squared_norm
    factor = _polynomial(gram)
    product = (factor * squared_norm.rsqrt()).to(matrix.dtype)
    for _ in range(_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ matrix


def _polynomial(gram: Tensor) -> Tensor:
    each = gram if gram.ndim == 2 else gram.flatten(0, -3)
    factor = (torch.addmm if gram.ndim == 2 else torch.baddbmm)(each, each, each, beta=_B, alpha=_C).view(gram.shape)
    _diagonal(factor).add_(_A)
    return factor


def _diagonal(square: Tensor) -> Tensor:
    return square.diagonal(dim1=-2, dim2=-1)


def quickest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        native = cuda.sixteen_bit_type() is torch.bfloat16
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def velocity_of(optimiser: torch.optim.Optimizer, weight: Tensor) -> Tensor:
    """The momentum of `weight`, which starts at zero. It has the key that `torch.optim.SGD` gives its own."""
    state = optimiser.state[weight]
    if not state:
        state["momentum_buffer"] = torch.zeros_like(weight)
    return state["momentum_buffer"]


class Muon(torch.optim.Optimizer):
    """A group with no "weight_decay" is rescaled to a fixed norm instead, which suits filters before batch norm.

    With `twins`, it steps as if they had shared their gradients.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        rate: float,
        momentum: float,
        dtype: torch.dtype,
        twins: Twins | None = None,
    ) -> None:
        super().__init__(groups, {"lr": rate, "momentum": momentum})
        self.dtype = dtype
        self.twins = twins

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for alike in self._together():
            self._step_together(alike)

    def _step_together(self, alike: list[tuple[Any, dict[str, Any]]]) -> None:
        first = alike[0][0]
        directions = first.new_empty((len(alike), *first.shape), dtype=self.dtype)
        for (weight, group), direction in zip(alike, directions, strict=True):
            velocity = velocity_of(self, weight)
            torch.add(weight.grad, velocity, alpha=group["momentum"], out=velocity)
            torch.add(weight.grad, velocity, alpha=group["momentum"], out=direction)  # Nesterov's
        if self.twins:
            halves = self.twins.halves(first)
            updates = halves.join(orthogonalise(halves.split(directions), in_blocks=True))
        else:
            updates = orthogonalise(directions.flatten(2).squeeze(0))
        for (weight, group), update in zip(alike, updates.view(directions.shape), strict=True):
            if "weight_decay" in group:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            else:
                weight.mul_(math.sqrt(len(weight)) / weight.norm())
            weight.sub_(update, alpha=group["lr"])

    def _together(self) -> Iterable[list[tuple[Any, dict[str, Any]]]]:
        """An accelerator takes filters of one shape at once. A CPU does better with one layer in its cache."""
        sets = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    sets[id(weight) if weight.is_cpu else weight.shape].append((weight, group))
        return sets.values()

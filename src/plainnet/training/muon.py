"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised, so every direction moves as far."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315
_STEPS = 3


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1 with Newton-Schulz steps X <- (a + b XX^T + c (XX^T)^2) X.

    Every step multiplies X by a polynomial in XX^T, so the steps run on that small square and touch X just twice.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    gram = matrix @ matrix.T
    squared_norm = gram.diagonal().float().sum().clamp(min=1e-30)
    gram /= squared_norm
    factor = _polynomial(gram)
    product = factor * squared_norm.rsqrt()
    for _ in range(_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ matrix


def _polynomial(gram: Tensor) -> Tensor:
    factor = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal().add_(_A)
    return factor


def quickest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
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
    """A group with no "weight_decay" is rescaled to a fixed norm instead, which suits filters before batch norm."""

    def __init__(self, groups: Iterable[dict[str, Any]], rate: float, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": rate, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = velocity_of(self, weight)
                torch.add(weight.grad, velocity, alpha=group["momentum"], out=velocity)
                nesterov = weight.grad.add_(velocity, alpha=group["momentum"])
                update = orthogonalise(nesterov.flatten(1).to(self.dtype))
                if "weight_decay" in group:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                else:
                    weight.mul_(math.sqrt(len(weight)) / weight.norm())
                weight.sub_(weight.grad.copy_(update.view(weight.shape)), alpha=group["lr"])

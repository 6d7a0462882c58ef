"""Fit the last layer alone, by ridge regression on features that are computed once.

The penalty and the calibration are chosen on inner folds of the images that a head is fitted on, and on no others.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from plainnet.nets.layers import Layer, pooled_blocks
from plainnet.tasks import Loss

_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1000.0)  # for features of unit length
_FIRST_TRIED = 4
_INNER_FOLDS = 5
_ENOUGH_TO_CHOOSE_ON = 1000  # images
_INTERCEPT = 3.0  # a constant feature, large enough that the penalty hardly touches its weight
_WEIGHT_OF_THE_FIRST_BLOCK = 0.5  # the earliest stage's means say more of the lighting than of the subject


class Ridge:
    """`features` is overwritten. `units` and `strata` are as `Dataset` gives them, for the same images."""

    def __init__(
        self,
        features: Tensor,
        layers: Sequence[Layer],
        targets: Tensor,
        loss: Loss,
        units: np.ndarray,
        strata: np.ndarray,
    ) -> None:
        self.targets = targets
        self.loss = loss
        self.units = units
        self.strata = strata
        self.centre = features.mean(0)
        self.factors = _factors(features.sub_(self.centre), pooled_blocks(layers) or [features.shape[1]])
        features *= self.factors
        self.basis = None
        if len(features) < features.shape[1]:  # the same problem, in as many dimensions as there are images
            self.basis, coordinates = torch.linalg.qr(features.T)
            features = coordinates.T
        wanted, weights = loss.least_squares(targets)
        self.roots = weights.sqrt()[:, None]
        self.inputs = torch.nn.functional.pad(features, (0, 1), value=_INTERCEPT).mul_(self.roots)
        self.wanted = wanted.mul_(self.roots)
        self.moments = self.inputs.T @ self.inputs, self.inputs.T @ self.wanted

    def fit(self, held_out: np.ndarray | None = None) -> Tensor:
        """Calibrated coefficients, from all the images but those rows."""
        held_out = np.arange(0) if held_out is None else held_out
        moments = self._without(self.moments, held_out)
        inner = self._inner_folds(np.setdiff1d(np.arange(len(self.inputs)), held_out))
        inner_moments = [self._without(moments, rows) for rows in inner]
        rows = np.concatenate(inner)

        @cache
        def trial(step: int) -> tuple[float, Tensor]:
            pairs = zip(inner, inner_moments, strict=True)
            scores = torch.cat([self.inputs[own] @ _solve(*rest, _PENALTIES[step]) for own, rest in pairs])
            return float((scores - self.wanted[rows]).square().sum()), scores

        step = _FIRST_TRIED
        for way in (-1, 1):  # downhill
            while 0 <= step + way < len(_PENALTIES) and trial(step + way)[0] < trial(step)[0]:
                step += way
        factors, offsets = self.loss.fit_scaling(trial(step)[1] / self.roots[rows], self.targets[rows])
        coefficients = _solve(*moments, _PENALTIES[step]) * factors
        coefficients[-1] += offsets / _INTERCEPT
        return coefficients

    def logits(self, coefficients: Tensor, rows: np.ndarray) -> Tensor:
        return self.inputs[rows] @ coefficients / self.roots[rows]

    @torch.no_grad()
    def write(self, coefficients: Tensor, head: torch.nn.Linear) -> None:
        """With the features' centring and scaling folded in."""
        weight = (coefficients[:-1] if self.basis is None else self.basis @ coefficients[:-1]).T * self.factors
        head.weight.copy_(weight)
        head.bias.copy_(_INTERCEPT * coefficients[-1] - weight @ self.centre)

    def _without(self, moments: tuple[Tensor, Tensor], rows: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs = self.inputs[rows]
        return moments[0].addmm(inputs.T, inputs, alpha=-1), moments[1].addmm(inputs.T, self.wanted[rows], alpha=-1)

    def _inner_folds(self, rows: np.ndarray) -> list[np.ndarray]:
        """Groups are dealt out in turn, class by class. Of many images, a fold or two is enough."""
        _, firsts, owners = np.unique(self.units[rows], return_index=True, return_inverse=True)
        folds = np.argsort(np.argsort(self.strata[rows][firsts], kind="stable"))[owners] % _INNER_FOLDS
        used = min(int(folds.max()) + 1, -(-_ENOUGH_TO_CHOOSE_ON * _INNER_FOLDS // len(rows)))
        return [rows[folds == fold] for fold in range(used)]


def _factors(centred: Tensor, blocks: list[int]) -> Tensor:
    """What gives each block the same mean length, and all of them together a length of one."""
    shares = torch.ones(len(blocks))
    shares[0] = _WEIGHT_OF_THE_FIRST_BLOCK
    lengths = torch.stack([block.norm() for block in centred.split(blocks, 1)]) / len(centred) ** 0.5
    return (shares / shares.norm() / lengths.clamp(min=1e-6)).repeat_interleave(torch.tensor(blocks))


def _solve(gram: Tensor, products: Tensor, penalty: float) -> Tensor:
    penalised = gram.clone()
    # In float32, a penalty far below the largest sums would be lost in their rounding.
    penalised.diagonal().add_(max(penalty, 1e-6 * float(gram.diagonal().max())))
    return torch.cholesky_solve(products, torch.linalg.cholesky(penalised))

"""Fit the last layer alone, as a logistic regression on features that are computed once."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_MOST_ITERATIONS = 100


def fit_head(head: nn.Linear, features: Tensor, mean_loss: Callable[[Tensor], Tensor], penalty: float) -> None:
    """Minimise the summed loss plus `penalty` / 2 times the squared weights, on centred features of unit length.

    The problem is convex, so there is no rate to choose. `features` is rescaled in place and put back.
    """
    centre = features.mean(0)
    length = (features.sub_(centre).norm() / len(features) ** 0.5).clamp(min=1e-12)
    features /= length
    weight, bias = (torch.zeros_like(parameter, requires_grad=True) for parameter in head.parameters())
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_MOST_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        total = mean_loss(torch.addmm(bias, features, weight.T)) + penalty / (2 * len(features)) * weight.square().sum()
        total.backward()
        return total.detach()

    optimiser.step(objective)
    with torch.no_grad():
        features.mul_(length).add_(centre)
        head.weight.copy_(weight / length)
        head.bias.copy_(bias - head.weight @ centre)

"""Which optimiser, at which rate, trains each parameter."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from plainnet.nets.builder import Network
from plainnet.training.initialisation import output_scale
from plainnet.training.muon import Muon, descend, quickest_dtype, velocity_of
from plainnet.training.recipes import Recipe

# SGD beside Muon. Rates are for each image in the batch.
_SHIFT_RATE, _HEAD_RATE, _SGD_MOMENTUM = 0.053, 1.34, 0.85
_HEAD_DECAY_SHARE = 0.075
# Adam beside Muon, as multiples of Muon's rate. A dense layer's is also divided by its number of inputs.
_BIAS_SHARE, _DENSE_SHARE = 0.25, 50.0
_NEW_HEAD_RATE = 2.0  # divided likewise
_FITTED_HEAD_SHARE = 16.0  # of the body's rate, divided likewise
_LONGEST_GRADIENT = 2.0


class PaperSGD(Optimizer):
    """AlexNet, section 5: v <- momentum v - rate (decay w + gradient), then w <- w + v.

    The rate is inside the velocity, so this parts from `torch.optim.SGD` once the rate changes.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float, momentum: float, decay: float) -> None:
        super().__init__(parameters, {"lr": rate, "momentum": momentum, "weight_decay": decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = velocity_of(self, weight).mul_(group["momentum"])
                descend(velocity, weight, group["lr"] * group["weight_decay"])
                descend(velocity, weight.grad, group["lr"])
                weight.add_(velocity)


def make_optimisers(net: Network, recipe: Recipe, batch_size: int, precision: str) -> list[Optimizer]:
    rate, momentum, decay = recipe.learning_rate, recipe.momentum, recipe.weight_decay
    trained, head = [parameter for parameter in net.parameters() if parameter.requires_grad], net.head()
    body = [parameter for parameter in trained if all(parameter is not own for own in head.parameters())]
    if recipe.optimiser == "none":
        return []
    if recipe.optimiser == "sgd":
        return [SGD(trained, rate, momentum, weight_decay=decay, fused=trained[0].is_cuda)]
    if recipe.optimiser == "paper_sgd":
        return [PaperSGD(trained, rate, momentum, decay)]
    groups: list[dict[str, Any]] = [{"params": body}, {"params": list(head.parameters())}]
    if recipe.optimiser == "adam":
        groups[1]["lr"] = _NEW_HEAD_RATE / head.in_features
        return [Adam(groups, rate, (momentum, 0.999), weight_decay=decay, fused=True)]
    if recipe.optimiser == "clipped_sgd":
        groups[1]["lr"] = rate * _FITTED_HEAD_SHARE / head.in_features
        optimiser = SGD(groups, rate, momentum, weight_decay=decay, fused=True)
        optimiser.register_step_pre_hook(lambda *_: _clip(body))
        return [optimiser]
    filters = [conv.weight for conv in net.layers(nn.Conv2d).values() if conv.weight.requires_grad]
    dtype = quickest_dtype(filters[0].device) if precision == "fast" else torch.float32
    if recipe.optimiser == "muon_sgd":
        return [Muon([{"params": filters}], rate, momentum, dtype), _sgd_beside_muon(net, recipe, batch_size)]
    # Each layer's steps are in proportion to its first weights, whatever scale the initialisation found for them.
    sizes = {weight: float(weight.detach().norm()) / math.sqrt(len(weight)) for weight in filters}
    groups = [{"params": [weight], "lr": rate * size, "weight_decay": decay / size} for weight, size in sizes.items()]
    return [Muon(groups, rate, momentum, dtype), _adam_beside_muon(net, recipe)]


def _clip(parameters: list[nn.Parameter]) -> None:
    """Images unlike the ones that the weights know give gradients that would undo those weights in a few steps."""
    nn.utils.clip_grad_norm_(parameters, _LONGEST_GRADIENT)


def _sgd_beside_muon(net: Network, recipe: Recipe, batch_size: int) -> Optimizer:
    # The head trains as if its weights were in_features times larger and its logits divided by as much.
    # Doing that through its rate and decay leaves the network a standard one at every step.
    head_scale = net.head().in_features ** 2
    shifts = [norm.bias for norm in net.layers(nn.BatchNorm2d).values()]
    groups = [
        {"params": shifts, "lr": _SHIFT_RATE * batch_size, "weight_decay": recipe.weight_decay},
        {
            "params": [net.head().weight],
            "lr": _HEAD_RATE * batch_size / head_scale,
            "weight_decay": _HEAD_DECAY_SHARE * recipe.weight_decay * head_scale,
        },
    ]
    return SGD(groups, momentum=_SGD_MOMENTUM, nesterov=True, fused=shifts[0].is_cuda)


def _adam_beside_muon(net: Network, recipe: Recipe) -> Optimizer:
    """Orthogonalising a dense layer of 25,088 by 4,096 would cost more than all the rest of a step."""
    bias_rate = recipe.learning_rate * _BIAS_SHARE
    groups: list[dict[str, Any]] = [{"params": norm.parameters()} for norm in net.layers(nn.BatchNorm2d).values()]
    for name, layer in net.weighted_layers().items():
        groups.append({"params": [layer.bias], "lr": bias_rate * output_scale(net, name)})
        if isinstance(layer, nn.Linear):
            groups.append({"params": [layer.weight], "lr": recipe.learning_rate * _DENSE_SHARE / layer.in_features})
    return Adam(groups, bias_rate, (0.9, 0.99), fused=True)


def blank_state(optimiser: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """What `optimiser` remembers about `weight`, as it is before the first step."""
    zeros = weight.new_zeros(()).expand(weight.shape)
    if isinstance(optimiser, Adam):
        return {"step": torch.zeros(()), "exp_avg": zeros, "exp_avg_sq": zeros}
    return {"momentum_buffer": zeros}

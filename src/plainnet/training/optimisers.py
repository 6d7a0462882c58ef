"""Which optimiser, at which rate, trains each parameter."""

import torch
from torch.optim import SGD, Optimizer

from plainnet.nets.builder import Network
from plainnet.training.muon import Muon, quickest_dtype
from plainnet.training.recipes import Recipe

# Beside Muon. Rates are for each image in the batch.
_SHIFT_RATE, _HEAD_RATE, _SGD_MOMENTUM = 0.053, 1.34, 0.85


def make_optimisers(net: Network, recipe: Recipe, batch_size: int, precision: str) -> list[Optimizer]:
    if recipe.optimiser == "sgd":
        return [SGD(net.parameters(), recipe.learning_rate, recipe.momentum, weight_decay=recipe.weight_decay)]
    trained = [parameter for parameter in net.features.parameters() if parameter.requires_grad]
    filters, shifts = ([parameter for parameter in trained if parameter.ndim == rank] for rank in (4, 1))
    dtype = quickest_dtype(filters[0].device) if precision == "fast" else torch.float32
    # The head trains as if its weights were in_features times larger and its logits divided by as much.
    # Doing that through its rate and decay leaves the network a standard one at every step.
    head_scale = net.classifier.in_features**2
    shift_decay = recipe.weight_decay * _SHIFT_RATE  # the share of itself that a parameter loses, for each image
    groups = [
        {"params": shifts, "lr": _SHIFT_RATE * batch_size, "weight_decay": recipe.weight_decay},
        {
            "params": [net.classifier.weight],
            "lr": _HEAD_RATE * batch_size / head_scale,
            "weight_decay": shift_decay / _HEAD_RATE * head_scale,
        },
    ]
    return [
        Muon(filters, recipe.learning_rate, recipe.momentum, dtype),
        SGD(groups, momentum=_SGD_MOMENTUM, nesterov=True),
    ]

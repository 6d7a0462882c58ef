"""Check the engine against PyTorch in float64, output and gradients alike."""

import copy
import math

import torch
from hypothesis import settings
from torch import nn
from torch.nn import functional as F

import plainnet

TOLERANCE = 1e-5
TOLERANCES = {"exact": TOLERANCE, "fast": 4e-3}
USUAL_EXAMPLES = 60


def examples(count):
    """So many in the usual profile, and fewer in proportion under an emulator."""
    return settings(max_examples=math.ceil(count * settings().max_examples / USUAL_EXAMPLES))


def relative_error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-300))


def forward_with_engines_choices(layers, precise_layers, x, precise_x, precision):
    """Run `precise_layers`, but let the engine decide each ReLU and pool: a near tie can fall either way."""
    pending = []
    for layer, precise in zip(copy.deepcopy(layers), precise_layers, strict=True):
        if not isinstance(layer, nn.ReLU | nn.MaxPool2d):
            pending.append(layer)
            precise_x = precise(precise_x)
            continue
        x = plainnet.accelerate(nn.Sequential(*pending), precision)(x.requires_grad_()).detach()
        pending = []
        if isinstance(layer, nn.ReLU):
            x, precise_x = x.relu(), precise_x * (x > 0)
        else:
            x, places = F.max_pool2d(x, 2, return_indices=True)
            precise_x = precise_x.flatten(2).gather(2, places.flatten(2)).view(x.shape)
    return precise_x


def errors_against_float64(layers, x, precision="exact"):
    """The error of the output, of every gradient and of every running statistic, by name."""
    precise_layers = copy.deepcopy(layers).double()
    precise_x = x.detach().double().requires_grad_()
    expected = forward_with_engines_choices(layers, precise_layers, x.detach(), precise_x, precision)
    found = plainnet.accelerate(layers, precision)(x.requires_grad_())
    assert type(found.grad_fn).__name__ == "UnpackBackward", "the kernels did not run"
    gradient = torch.randn_like(found)
    found.backward(gradient)
    expected.backward(gradient.double())

    errors = {"output": relative_error(found, expected), "input": relative_error(x.grad, precise_x.grad)}
    for (name, parameter), precise in zip(layers.named_parameters(), precise_layers.parameters(), strict=True):
        is_truly_zero = precise.grad.norm() < 1e-9 * gradient.norm()  # such as a bias before batch statistics
        errors[name] = float(parameter.grad.norm()) if is_truly_zero else relative_error(parameter.grad, precise.grad)
    for (name, buffer), precise in zip(layers.named_buffers(), precise_layers.buffers(), strict=True):
        errors[name] = relative_error(buffer, precise.double())
    return errors


def randomise_norms(net):
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                if tensor is not None:
                    nn.init.normal_(tensor)  # negative scales too, which reverse a pool's order
            if norm.running_var is not None:
                nn.init.uniform_(norm.running_var, 0.5, 2)
    return net

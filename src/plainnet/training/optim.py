"""Which optimiser, at which rate, trains each parameter."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from plainnet.engine import cuda
from plainnet.nets.network import Network
from plainnet.options import Runtime
from plainnet.training.init import output_scale
from plainnet.training.muon import Muon, quickest_dtype, velocity_of
from plainnet.training.recipes import Recipe
from plainnet.training.run_folder import Epoch
from plainnet.training.symmetry import Twins

# SGD beside Muon. Rates are for each image in the batch.
_SHIFT_RATE = 0.053
_HEAD_RATE = 1.34
_SGD_MOMENTUM = 0.85
_HEAD_DECAY_SHARE = 0.075
# Adam beside Muon, as multiples of Muon's rate. A dense layer's is also divided by its number of inputs.
_BIAS_SHARE = 0.25
_DENSE_SHARE = 50.0
_NEW_HEAD_RATE = 2.0  # divided likewise
_MOST_DIVISIONS = 3
_SHORTEST_PATIENCE = 3
_MOST_HEAD_ITERATIONS = 100
_NEGLIGIBLE = 1e-25
_STEPS_BETWEEN_FLUSHES = 32  # too few for any recipe's momentum to take a negligible number below 1e-38


class Optimisers:
    """A recipe's optimisers as one, with the loss scaling that float16 needs."""

    def __init__(self, net: Network, recipe: Recipe, batch_size: int, runtime: Runtime) -> None:
        self.net = net
        self.twins = Twins(net) if recipe.symmetric else None
        self.each = make_optimisers(net, recipe, batch_size, runtime.precision, self.twins)
        self.groups = [group for optimiser in self.each for group in optimiser.param_groups]
        self.full_rates = [group["lr"] for group in self.groups]
        is_in_sixteen_bits = torch.device(runtime.device).type == cuda.DEVICE_TYPE and runtime.precision == "fast"
        needs_scaling = is_in_sixteen_bits and cuda.sixteen_bit_type() is torch.float16
        self.scaler = torch.amp.GradScaler(cuda.DEVICE_TYPE, enabled=needs_scaling)
        for _, table, key, blank in self.entries() if needs_scaling else ():
            # Fused SGD would make its momentum uninitialised, and keep it so if the scaler skips the first step.
            table[key] = blank.to(runtime.device).contiguous()

    def scale_rates(self, factor: float, tapers: Mapping[Tensor, float]) -> None:
        """`tapers` has a further factor for some parameters. Each is in a group of its own layer."""
        for group, rate in zip(self.groups, self.full_rates, strict=True):
            group["lr"] = rate * factor * next((tapers[own] for own in group["params"] if own in tapers), 1)

    def step(self) -> None:
        if self.twins:
            self.twins.share_gradients()
        for optimiser in self.each:
            self.scaler.unscale_(optimiser)  # before any clipping
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()

    def flush_subnormals(self, step: int) -> None:
        """A dead unit's momentum would decay into subnormal numbers and stay, which halves an Intel core's speed."""
        if step % _STEPS_BETWEEN_FLUSHES:
            return
        for _, table, key, _ in self.entries():
            if (state := table.get(key)) is not None and state.is_cpu:
                torch.hardshrink(state, _NEGLIGIBLE, out=state)

    def tie_twins(self) -> None:
        if self.twins:
            self.twins.tie()

    def entries(self) -> Iterator[tuple[str, dict[str, Tensor], str, Tensor]]:
        """For each tensor that an optimiser keeps: its name in a checkpoint, its table and key, and its first value."""
        names = {parameter: name for name, parameter in self.net.named_parameters()}
        for optimiser in self.each:
            for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
                zeros = weight.new_zeros(()).expand(weight.shape)
                adams = {"step": torch.zeros(()), "exp_avg": zeros, "exp_avg_sq": zeros}
                for key, blank in (adams if isinstance(optimiser, Adam) else {"momentum_buffer": zeros}).items():
                    yield f"{key}.{names[weight]}", optimiser.state[weight], key, blank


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
                velocity.sub_(weight, alpha=group["lr"] * group["weight_decay"])
                velocity.sub_(weight.grad, alpha=group["lr"])
                weight.add_(velocity)


def make_optimisers(
    net: Network, recipe: Recipe, batch_size: int, precision: str, twins: Twins | None = None
) -> list[Optimizer]:
    rate = recipe.learning_rate
    momentum = recipe.momentum
    decay = recipe.weight_decay
    head = net.head()
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    body = [parameter for parameter in trained if all(parameter is not own for own in head.parameters())]
    groups: list[dict[str, Any]] = [{"params": body}, {"params": list(head.parameters())}]
    if recipe.optimiser == "paper_sgd":
        return [PaperSGD(trained, rate, momentum, decay)]
    if recipe.optimiser == "adam":
        groups[1]["lr"] = _NEW_HEAD_RATE / head.in_features
        return [Adam(groups, rate, (momentum, 0.999), weight_decay=decay, fused=True)]
    if recipe.optimiser == "sgd":
        if recipe.head_rate_share:
            groups[1]["lr"] = rate * recipe.head_rate_share / head.in_features
        optimiser = SGD(groups, rate, momentum, weight_decay=decay, fused=head.weight.is_cuda or bool(recipe.clip_norm))
        if recipe.clip_norm:
            optimiser.register_step_pre_hook(lambda *_: _clip(body, recipe))
        return [optimiser]
    filters = [conv.weight for conv in net.layers(nn.Conv2d).values() if conv.weight.requires_grad]
    dtype = quickest_dtype(filters[0].device) if precision == "fast" else torch.float32
    if recipe.optimiser == "muon_sgd":
        groups = [{"params": [weight]} for weight in filters]
        return [Muon(groups, rate, momentum, dtype, twins), _sgd_beside_muon(net, recipe, batch_size)]
    # Each layer's steps are in proportion to its first weights, whatever scale the initialisation found for them.
    sizes = {weight: float(weight.detach().norm()) / math.sqrt(len(weight)) for weight in filters}
    groups = [{"params": [weight], "lr": rate * size, "weight_decay": decay / size} for weight, size in sizes.items()]
    return [Muon(groups, rate, momentum, dtype), _adam_beside_muon(net, recipe)]


def _clip(parameters: list[nn.Parameter], recipe: Any) -> None:
    nn.utils.clip_grad_norm_(parameters, recipe.clip_norm)


def _sgd_beside_muon(net: Network, recipe: Recipe, batch_size: int) -> Optimizer:
    # The head trains as if its weights were in_features times larger and its logits divided by as much.
    # Doing that through its rate and decay leaves the network a standard one at every step.
    head_scale = net.head().in_features ** 2
    shifts = [norm.bias for norm in net.layers(nn.BatchNorm2d).values()]
    groups = [
        *({"params": [own], "lr": _SHIFT_RATE * batch_size, "weight_decay": recipe.weight_decay} for own in shifts),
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


def rate_factor(recipe: Recipe, step: int, steps: int, history: Sequence[Epoch]) -> float:
    """The share of each full rate that step number `step` of `steps` uses."""
    progress = step / steps
    if recipe.schedule == "plateau":
        factor = 0.1 ** _plateaus(history, patience=max(_SHORTEST_PATIENCE, recipe.epochs // 15))
    else:
        factor = 1 - progress if recipe.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return factor * min(1, (step + 1) / (recipe.warm_up * steps + 1))


def _plateaus(history: Sequence[Epoch], patience: int) -> int:
    """How often the validation error has gone `patience` epochs without a new best. The loss breaks ties."""
    best = math.inf, math.inf
    waited = plateaus = 0
    for row in history:
        if row.validation_metric is None or row.validation_loss is None:
            standing = 1 - row.train_metric, row.train_loss
        else:
            standing = 1 - row.validation_metric, row.validation_loss
        waited = 0 if standing < best else waited + 1
        best = min(best, standing)
        if waited == patience:
            waited = 0
            plateaus += 1
    return min(plateaus, _MOST_DIVISIONS)


def fit_head(head: nn.Linear, features: Tensor, mean_loss: Callable[[Tensor], Tensor], penalty: float) -> None:
    """Fit the last layer alone, on features that are computed once.

    It minimises the summed loss plus `penalty` / 2 times the squared weights, on centred features of unit length.
    The problem is convex, so there is no rate to choose. `features` is overwritten.
    """
    centre = features.mean(0)
    length = (features.sub_(centre).norm() / len(features) ** 0.5).clamp(min=1e-12)
    features /= length
    weight, bias = (torch.zeros_like(parameter, requires_grad=True) for parameter in head.parameters())
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_MOST_HEAD_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        total = mean_loss(torch.addmm(bias, features, weight.T)) + penalty / (2 * len(features)) * weight.square().sum()
        total.backward()
        return total.detach()

    optimiser.step(objective)
    with torch.no_grad():
        head.weight.copy_(weight / length)
        head.bias.copy_(bias - head.weight @ centre)

"""Say what ran on the kernels, and why the rest did not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plainnet.arguments import type_checked
from plainnet.engine.executor import watcher
from plainnet.engine.patterns import (
    does_nothing,
    has_hooks,
    is_layer,
    is_plain,
    pytorch_is_watching,
    why_no_kernel,
)
from plainnet.engine.proxy import Proxy, original_of
from plainnet.engine.worth import FEWEST_DENSE_WEIGHTS
from plainnet.errors import PlainnetError

KERNELS = "kernels"
_FUSED = (nn.BatchNorm2d, nn.ReLU, nn.Tanh)


@type_checked("example")
def coverage(quick: nn.Module, example: Any) -> dict[str, str]:
    """For each layer of an accelerated module, by its path: "kernels", or why it ran on PyTorch for this input.

    `example` is the input, or a tuple of them. The module's buffers and PyTorch's random state are left as they were.
    """
    inputs = example if isinstance(example, tuple) else (example,)
    if not any(isinstance(each, Proxy) for each in quick.modules()):
        raise PlainnetError("coverage takes what plainnet.accelerate returned, or a module that holds it.")
    if not (tensors := [each for each in inputs if isinstance(each, Tensor)]):
        raise PlainnetError(f"example must be a tensor or a tuple of the inputs, not a {type(example).__name__}.")
    verdicts: dict[int, bool] = {}

    def note(owners: Sequence[nn.Module | Tensor], verdict: bool) -> None:
        verdicts.update({id(owner): verdict or verdicts.get(id(owner), False) for owner in owners})

    saved = [(buffer, buffer.clone()) for buffer in quick.buffers()]
    token = watcher.set(note)
    try:
        with torch.random.fork_rng([]):
            quick(*inputs)
    finally:
        watcher.reset(token)
        with torch.no_grad():
            for buffer, values in saved:
                buffer.copy_(values)

    layers = {path: original_of(layer) for path, layer in quick.named_modules() if is_layer(path, layer)}
    return {path: _reason(layer, verdicts, tensors[0]) for path, layer in layers.items()}


def _reason(layer: nn.Module, verdicts: dict[int, bool], x: Tensor) -> str:
    verdict = verdicts.get(id(layer), verdicts.get(id(vars(layer).get("weight", layer._parameters.get("weight")))))
    if verdict is not None:
        return KERNELS if verdict else "too little work to gain at this size"
    if does_nothing(layer):
        return "does nothing"
    if pytorch_is_watching():
        return "PyTorch is casting, tracing or compiling"
    if not is_plain(x):
        return "the input is not float32 on the CPU"
    if isinstance(layer, nn.Conv2d) and (reason := why_no_kernel(layer)):
        return reason
    if isinstance(layer, nn.Linear) and layer.in_features * layer.out_features < FEWEST_DENSE_WEIGHTS:
        return "too few weights to gain"
    if isinstance(layer, _FUSED):
        return "has a hook" if has_hooks(layer) else "is fused only right after a convolution, in a Sequential"
    if isinstance(layer, nn.Conv2d | nn.Linear | nn.MaxPool2d | nn.LocalResponseNorm):
        return "did not run, or its input or settings have no kernel"
    return f"{layer.__class__.__name__} has no kernel"

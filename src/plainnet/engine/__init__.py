"""`accelerate`: the same module, on faster kernels. Nothing here knows any particular network."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from plainnet.engine.executor import Executor
from plainnet.engine.patterns import HOOK_TABLES
from plainnet.engine.twin import make_twin, original_of
from plainnet.errors import PlainnetError, check_choice

PRECISIONS = ("exact", "fast")
Module = TypeVar("Module", bound=nn.Module)


def accelerate(module: Module, precision: str = "exact", frozen: bool = False) -> Module:
    """A stand-in for `module` whose convolutions, batch norm, ReLU, LRN, pooling and dense layers run faster.

    `precision` is "exact" for float32, or "fast" for 16 bits: int16 within a CPU's convolutions, and autocast on CUDA.

    The two share parameters, buffers, hooks and training mode. With `frozen`, the stand-in is instead a snapshot
    in evaluation mode, whose weights are prepared once; gradients still reach the input.
    """
    if not isinstance(module, nn.Module):
        raise PlainnetError(f"accelerate() takes a torch.nn.Module, not a {type(module).__name__}.")
    check_choice("precision", precision, PRECISIONS)
    source = _snapshot(original_of(module)) if frozen else original_of(module)
    return make_twin(source, Executor(source.parameters() if frozen else None, precision == "fast"))  # type: ignore[return-value]


def _snapshot(module: nn.Module) -> nn.Module:
    """A copy with its own weights, and the original's hooks."""
    with torch.inference_mode(False):
        stand_ins = {}
        for layer in module.modules():
            for name, value in vars(layer).items():
                if name in HOOK_TABLES:
                    stand_ins[id(value)] = value
                elif isinstance(value, Tensor) and not value.is_leaf:  # a pruned weight, which deepcopy refuses
                    stand_ins[id(value)] = value.detach().clone()
        snapshot = copy.deepcopy(module, stand_ins)
    for layer in snapshot.modules():
        if layer._is_full_backward_hook is None:  # registering one later sets this on the original alone
            layer._is_full_backward_hook = True
    return snapshot.eval().requires_grad_(False)

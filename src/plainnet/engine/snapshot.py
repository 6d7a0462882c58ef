"""The copy that `frozen=True` takes, and how an edit to its weights is noticed."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

_VALUES_SAMPLED = 61


def take_snapshot(module: nn.Module) -> nn.Module:
    """A copy with its own weights and its own tables of hooks, which begin with the original's."""
    layers = {id(layer): layer for layer in module.modules()}
    with torch.inference_mode(False):
        stand_ins: dict[int, Any] = {}
        for layer in layers.values():
            for name, value in vars(layer).items():
                if name.endswith("_hooks") and name.startswith(("_forward", "_backward")):
                    # A copy of someone's recorder would record unseen. A layer's own method must follow the copy.
                    stand_ins |= {id(hook): hook for hook in value.values() if id(_owner(hook)) not in layers}
                elif isinstance(value, Tensor) and not value.is_leaf:  # a pruned weight, which deepcopy refuses
                    stand_ins[id(value)] = value.detach().clone()
        return copy.deepcopy(module, stand_ins).eval().requires_grad_(False)


def _owner(hook: Any) -> Any:
    return getattr(getattr(hook, "func", hook), "__self__", hook)


class FrozenParameter(nn.Parameter):
    """PyTorch does not count a write through `.data` as a new version of the tensor. This does."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


def version_key(tensor: Tensor) -> Hashable:
    """Changes when the tensor is edited.

    Writes through NumPy leave the version alone. So a sample of its values is part of this.
    """
    values = tensor.detach().numpy()
    sample = values.flat[:: values.size // _VALUES_SAMPLED | 1]
    return tensor._version, tensor.data_ptr(), sample.tobytes()

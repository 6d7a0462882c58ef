"""The CUDA path: under `fast`, stock layers work channels last in PyTorch's autocast."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from plainnet.engine.patterns import acts_as, pytorch_is_watching
from plainnet.engine.strides import looks_channels_last

DEVICE_TYPE = "cuda"
_OPENING = (nn.Conv2d, nn.Linear)
_FOLLOWING = (*_OPENING, nn.BatchNorm2d, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d, nn.Dropout)


def sixteen_bit_type() -> torch.dtype:
    """float16 only on cards without bfloat16. Its small gradients vanish unless the loss is scaled."""
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def is_on_card(x: Any) -> bool:
    return isinstance(x, Tensor) and x.device.type == DEVICE_TYPE


def run_leading(layers: Sequence[nn.Module], x: Tensor, precision: str) -> tuple[Any, int]:
    """Run the first layers, if autocast suits them. Returns their output, and how many they were."""
    if precision == "fast" and (taken := autocast_layers(layers, x)):
        return _run_under_autocast(taken, x), len(taken)
    return x, 0


def autocast_layers(layers: Sequence[nn.Module], x: Tensor) -> list[nn.Module]:
    """Those whose maps no one else can see. LRN is not among them, because its squares overflow float16."""
    if type(x) is not Tensor or x.dtype is not torch.float32:
        return []
    if torch.is_autocast_enabled(DEVICE_TYPE) or pytorch_is_watching() or not _is_one_of(layers[0], _OPENING):
        return []
    return list(takewhile(lambda layer: _is_one_of(layer, _FOLLOWING), layers))


def _is_one_of(layer: nn.Module, kinds: Sequence[type[nn.Module]]) -> bool:
    return any(acts_as(layer, kind) for kind in kinds) and not getattr(layer, "return_indices", False)


def _run_under_autocast(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    """The result is float32, in the layout that PyTorch would give."""
    layout = torch.preserve_format
    if x.ndim == 4 and isinstance(layers[0], nn.Conv2d):
        deciding = [x, *(layer.weight for layer in layers if isinstance(layer, nn.Conv2d))]
        is_channels_last = any(looks_channels_last(tensor.shape, tensor.stride()) for tensor in deciding)
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        x = x.contiguous(memory_format=torch.channels_last)
    with torch.autocast(DEVICE_TYPE, sixteen_bit_type()):
        for layer in layers:
            x = layer(x)
    return x.to(torch.float32, memory_format=layout)

"""The CUDA path, from PyTorch's own parts: runs of stock layers work channels last and in 16 bits."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from plainnet.engine.patterns import acts_as, pytorch_is_watching
from plainnet.engine.strides import looks_channels_last
from plainnet.terminal import off_the_clock, warn

DEVICE_TYPE = "cuda"
_OPENING = (nn.Conv2d, nn.Linear)
_FOLLOWING = (*_OPENING, nn.BatchNorm2d, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d, nn.Dropout)


def sixteen_bit_type() -> torch.dtype:
    """float16 only on cards without bfloat16. Its small gradients vanish unless the loss is scaled."""
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def leading_layers(layers: Sequence[nn.Module], x: Any) -> list[nn.Module]:
    """Those whose maps no one else can see. LRN is not among them, because its squares overflow float16."""
    if type(x) is not Tensor or x.device.type != DEVICE_TYPE or x.dtype is not torch.float32:
        return []
    if torch.is_autocast_enabled(DEVICE_TYPE) or pytorch_is_watching() or not _is_one_of(layers[0], _OPENING):
        return []
    return list(takewhile(lambda layer: _is_one_of(layer, _FOLLOWING), layers))


def _is_one_of(layer: nn.Module, kinds: Sequence[type[nn.Module]]) -> bool:
    return any(acts_as(layer, kind) for kind in kinds) and not getattr(layer, "return_indices", False)


def run_layers(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    """The result is float32, in the layout that PyTorch would give."""
    if x.ndim != 4 or not isinstance(layers[0], nn.Conv2d):
        return _in_sixteen_bits(layers, x, sixteen_bit_type()).float()
    deciding = [x, *(layer.weight for layer in layers if isinstance(layer, nn.Conv2d))]
    is_channels_last = any(looks_channels_last(tensor.shape, tensor.stride()) for tensor in deciding)
    y = _in_sixteen_bits(layers, x.contiguous(memory_format=torch.channels_last), sixteen_bit_type())
    return y.to(torch.float32, memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)


def _in_sixteen_bits(layers: Sequence[nn.Module], x: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(DEVICE_TYPE, dtype):
        for layer in layers:
            x = layer(x)
    return x


class Compiled(nn.Module):
    """A whole network in bfloat16 under `torch.compile`, for runs long enough to repay that.

    With `graphs`, its passes are replayed as CUDA graphs. Each then overwrites the gradients of the one before.
    """

    def __init__(self, net: nn.Module, graphs: bool) -> None:
        super().__init__()
        self.net = net
        self.is_new = True
        self.run: Callable[..., Tensor] = torch.compile(
            _in_sixteen_bits, dynamic=False, mode="reduce-overhead" if graphs else None
        )

    def forward(self, x: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        try:
            with off_the_clock() if self.is_new else nullcontext():
                return self.run([self.net], x, torch.bfloat16).float()
        except torch._dynamo.exc.TorchDynamoException as error:  # as without Triton or a C compiler
            self.run = _in_sixteen_bits
            logits = self.run([self.net], x, torch.bfloat16).float()  # a fault of the network's own comes again here
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            warn(f"torch.compile failed, so training goes on without it: {cause}")
            return logits
        finally:
            self.is_new = False

"""Even out a convolution's input channels before they are rounded to int16.

Channels share one scale there, so small values that meet large weights would be lost beside their neighbours.
Moving each channel's size from the weights to the input leaves the sum as it was: x w = (x size) (w / size).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet.engine.cpu.pointwise import scaling
from plainnet.kernels.pointwise import Epilogue

_OUTPUTS_SAMPLED = 16
_LEAST_EVEN_SIZE = 1 / 4  # of the mean. Rounding grows at most as much, and the public VGG16 stays above it
_IGNORED = 1 / 64
_MOST_IGNORED = 0.25


class Balanced(NamedTuple):
    weight: Tensor
    rescale: Epilogue | None
    """For the input. None where the weights are even as they are."""


@np.errstate(all="ignore")
def balance(weight: Tensor, groups: int, backward: bool) -> Balanced | None:
    """None where int16 is unsafe: some output reads only a part of the channels, which may be the small part."""
    # In NumPy, whose small operations cost less: this runs twice for each layer of a training step.
    grouped = weight.detach().unflatten(0, (groups, -1))
    by_output = grouped.numpy().swapaxes(1, 2) if backward else grouped.numpy()  # (groups, outputs, inputs, taps, taps)
    sample = _shares(by_output[:, :: max(1, by_output.shape[1] // _OUTPUTS_SAMPLED)])
    if sample.mean(1).min() >= _LEAST_EVEN_SIZE and not _is_selective(sample):
        return Balanced(weight, None)
    shares = _shares(by_output)
    sizes = shares.mean(1, keepdims=True)
    divisors = sizes.clip(min=np.finfo(np.float32).tiny)
    if not np.isfinite(sizes).all() or _is_selective(np.where(sizes == 0, 1, shares / divisors)):
        return None
    if sizes.min() >= _LEAST_EVEN_SIZE:
        return Balanced(weight, None)
    evened = grouped / torch.from_numpy(divisors.swapaxes(1, 2) if backward else divisors)[..., None, None]
    return Balanced(evened.flatten(0, 1), scaling(torch.from_numpy(sizes.flatten())))


def _shares(by_output: np.ndarray) -> np.ndarray:
    """(groups, outputs, inputs): the size of each filter, over the mean size of its output's filters."""
    sizes = np.einsum("goiyx->goi", np.abs(by_output))
    means = sizes.mean(2, keepdims=True)
    return sizes / np.where(means == 0, 1, means)


def _is_selective(shares: np.ndarray) -> bool:
    ignored = (shares < _IGNORED).sum(2)
    is_live = shares.max(2) > 0
    return bool((ignored * is_live).max() > _MOST_IGNORED * shares.shape[2])

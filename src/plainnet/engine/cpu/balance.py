"""Even out a convolution's input channels before they are rounded to int16.

Channels share one scale there, so small values that meet large weights would be lost beside their neighbours.
Moving each channel's size from the weights to the input leaves the sum as it was: x w = (x size) (w / size).
"""

from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.pointwise import scaling
from plainnet.kernels.balance import IGNORED, LEAST_EVEN_SIZE, MOST_IGNORED, SampleJob, find_uneven
from plainnet.kernels.pointwise import Epilogue


class Balanced(NamedTuple):
    weight: Tensor
    rescale: Epilogue | None
    """For the input. None where the weights are even as they are."""


def balance(weight: Tensor, groups: int, backward: bool, workspace: Workspace) -> Balanced | None:
    """None where int16 is unsafe: some output reads only a part of the channels, which may be the small part."""
    filters, channels, taps, _ = weight.shape
    per_filter, per_channel, per_row, per_column = weight.stride()
    counts = (filters // groups, channels)[:: -1 if backward else 1]
    steps = (per_filter, per_channel)[:: -1 if backward else 1]
    strides = (per_filter * filters // groups, steps[0], steps[1], per_row, per_column)
    verdicts = array("f", [0] * groups)
    job = SampleJob(weight, (counts[0], counts[1], taps), strides, verdicts.buffer_info()[0])
    threads.run_now([threads.Launch(find_uneven, job, groups, 2 * counts[1])], workspace)
    return _evened(weight, groups, backward) if any(verdicts) else Balanced(weight, None)


@np.errstate(all="ignore")
def _evened(weight: Tensor, groups: int, backward: bool) -> Balanced | None:
    grouped = weight.detach().unflatten(0, (groups, -1))
    by_output = grouped.numpy().swapaxes(1, 2) if backward else grouped.numpy()  # (groups, outputs, inputs, taps, taps)
    shares = _shares(by_output)
    sizes = shares.mean(1, keepdims=True)
    divisors = sizes.clip(min=np.finfo(np.float32).tiny)
    if not np.isfinite(sizes).all() or _is_selective(np.where(sizes == 0, 1, shares / divisors)):
        return None
    if sizes.min() >= LEAST_EVEN_SIZE:
        return Balanced(weight, None)
    evened = grouped / torch.from_numpy(divisors.swapaxes(1, 2) if backward else divisors)[..., None, None]
    return Balanced(evened.flatten(0, 1), scaling(torch.from_numpy(sizes.flatten())))


def _shares(by_output: np.ndarray) -> np.ndarray:
    """(groups, outputs, inputs): the size of each filter, over the mean size of its output's filters."""
    sizes = np.einsum("goiyx->goi", np.abs(by_output))
    means = sizes.mean(2, keepdims=True)
    return sizes / np.where(means == 0, 1, means)


def _is_selective(shares: np.ndarray) -> bool:
    ignored = (shares < IGNORED).sum(2)
    is_live = shares.max(2) > 0
    return bool((ignored * is_live).max() > MOST_IGNORED * shares.shape[2])

"""Even out a convolution's input channels before they are rounded to int16.

Channels share one scale there, so small values that meet large weights would be lost beside their neighbours.
Moving each channel's size from the weights to the input leaves the sum as it was: x w = (x size) (w / size).
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet.engine.cpu import threads
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.cpu.pointwise import scaling
from plainnet.engine.steps import Block, Step
from plainnet.kernels.balance import IGNORED, LEAST_EVEN_SIZE, MOST_IGNORED, SampleJob, find_uneven
from plainnet.kernels.pointwise import Epilogue
from plainnet.kernels.ties import may_be_quantised


class Balanced(NamedTuple):
    weight: Tensor
    rescale: Epilogue | None
    """For the input. None where the weights are even as they are."""


def look_even(layers: Sequence[tuple[Block, bool]], workspace: Workspace) -> list[bool]:
    """By a sample of each block's filters, going forward or `backward`. Nearly all layers do."""
    launches = []
    verdicts = [array("f", [0] * block.groups) for block, _ in layers]
    for (block, backward), own in zip(layers, verdicts, strict=True):
        filters, channels, taps, _ = block.weight.shape
        per_filter, per_channel, *per_tap = block.weight.stride()
        filters //= block.groups
        shape = (channels, filters, taps) if backward else (filters, channels, taps)
        steps = (per_channel, per_filter) if backward else (per_filter, per_channel)
        job = SampleJob(block.weight, shape, (per_filter * filters, *steps, *per_tap), own.buffer_info()[0])  # type: ignore[arg-type]
        launches.append(threads.Launch(find_uneven, job, block.groups, 2 * shape[1]))
    threads.run_now(launches, workspace)
    return [not any(own) for own in verdicts]


def even_blocks(steps: Sequence[Step], workspace: Workspace) -> set[tuple[int, bool]]:
    """For `Resources.even`. One launch for all layers and both directions costs less than one for each."""
    blocks = [step for step in steps if isinstance(step, Block) and step.stride == 1]
    blocks = [block for block in blocks if may_be_quantised("fast", block.weight.shape[1])]
    layers = [(block, backward) for block in blocks for backward in (False, True)]
    verdicts = look_even(layers, workspace) if layers else []
    return {(id(block), backward) for (block, backward), is_even in zip(layers, verdicts, strict=True) if is_even}


def balance(block: Block, backward: bool, resources: Resources) -> Balanced | None:
    """None where int16 is unsafe: some output reads only a part of the channels, which may be the small part."""
    if (id(block), backward) in resources.even or all(look_even([(block, backward)], resources.workspace)):
        return Balanced(block.weight, None)
    return _evened(block.weight, block.groups, backward)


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

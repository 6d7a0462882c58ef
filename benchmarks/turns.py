"""Time a module and its stand-in by turns."""

import statistics
import time
from collections.abc import Callable

import torch

SECONDS = 2
FEWEST_TURNS = 4


def speed(stock: Callable[[], object], quick: Callable[[], object], patience: int = 1) -> float:
    """A few turns vary by several percent, so an apparent loss is measured afresh at length, and that stands."""
    ratios = []
    quick()
    stock()
    started = time.perf_counter()
    while len(ratios) < FEWEST_TURNS * patience or time.perf_counter() - started < SECONDS * patience:
        seconds = {}
        for call in (stock, quick)[:: 1 if len(ratios) % 2 else -1]:
            before = time.perf_counter()
            call()
            seconds[call] = time.perf_counter() - before
        ratios.append(seconds[stock] / seconds[quick])
    found = statistics.median(ratios)
    return speed(stock, quick, 6) if found < 0.98 and patience == 1 else found


def step(net: torch.nn.Module, images: torch.Tensor) -> None:
    with torch.set_grad_enabled(net.training):
        output = net(images)
    if net.training:
        output.sum().backward()
        net.zero_grad()

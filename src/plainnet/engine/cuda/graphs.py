"""Keep a card busy when its kernels are short: record them once and replay them, and run some side by side."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plainnet.parallel import one_ahead
from plainnet.terminal import off_the_clock

_SIDE_STREAMS = 8


class _Recording(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    output: Tensor


class Graphed:
    """Calls `work`, and once it has seen the inputs' shapes before, replays its kernels as a CUDA graph.

    So `work` must queue the same kernels each time, and never wait for the card. Its output lasts until the next call.
    """

    def __init__(self, while_recording: Callable[[], AbstractContextManager]) -> None:
        self.while_recording = while_recording
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device_of(inputs[0]):
            if shapes not in self._recordings:  # kernels are compiled and chosen now, which cannot be recorded
                self._recordings[shapes] = None
                with off_the_clock():
                    return work(*inputs)
            recording = self._recordings[shapes] = self._recordings[shapes] or self._record(work, inputs)
            for own, given in zip(recording.inputs, inputs, strict=True):
                own.copy_(given)
            recording.graph.replay()
        return recording.output

    def _record(self, work: Callable[..., Tensor], inputs: Iterable[Tensor]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        copies = [torch.empty_like(tensor) for tensor in inputs]
        stream = _streams(copies[0].device)[0]
        # Another thread may be loading the next batch meanwhile.
        with self.while_recording(), torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            return _Recording(graph, copies, work(*copies))


@cache
def _streams(device: torch.device) -> list["torch.cuda.Stream"]:
    return [torch.cuda.Stream(device) for _ in range(1 + _SIDE_STREAMS)]


@cache
def _loading_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device, priority=-1)


def ahead_on_card(make: Callable[[int], Any], steps: Sequence[int], device: torch.device) -> Iterator[Any]:
    """`map`, for outcomes that are tuples. The next is made on a thread and a stream of its own, beside the caller."""
    own = _loading_stream(device)
    callers = torch.cuda.current_stream(device)
    own.wait_stream(callers)

    def make_aside(step: int) -> tuple[Any, "torch.cuda.Event"]:
        with torch.cuda.stream(own):
            return make(step), own.record_event()

    earlier = callers.record_event()
    for outcome, made in one_ahead(make_aside, steps):
        callers.wait_event(made)
        for part in outcome:
            if isinstance(part, Tensor) and part.is_cuda:
                part.record_stream(callers)
        yield outcome
        earlier.synchronize()  # or the host would run ever further ahead, holding a batch's memory for each step
        earlier = callers.record_event()


def side_by_side(tasks: Iterable[Callable[[], object]], device: torch.device) -> None:
    """Do tasks that share no memory that they write. In a graph their kernels overlap."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        for task in tasks:
            task()
        return
    main = torch.cuda.current_stream(device)
    sides = _streams(device)[1:]
    for side in sides:
        side.wait_stream(main)
    for task, side in zip(tasks, cycle(sides)):
        with torch.cuda.stream(side):
            task()
    for side in sides:
        main.wait_stream(side)

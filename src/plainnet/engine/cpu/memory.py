"""Reuse large buffers, because a fresh one costs a page fault for every few kilobytes."""

import heapq
import math
import threading
import weakref
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet.kernels.constants import LINE

_SMALLEST_KEPT = 1 << 14  # floats; the C allocator reuses smaller blocks by itself
_LOOSEST_FIT = 2  # a buffer serves requests down to half its size
_ALWAYS_KEPT = 1 << 26  # floats
_LARGEST_OWN_SCRATCH = 1 << 23  # floats
_CALLS_REMEMBERED = 32
_CALLS_THAT_MAKE_A_HABIT = 3
_SLACK = 1.5  # what may be held, as a multiple of the most that was ever in use at once


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + LINE, np.float32)  # NumPy asks the system for huge pages
    start = -memory.ctypes.data // memory.itemsize % LINE
    return memory[start : start + size]


class Workspace:
    """Hands out float32 tensors, and takes back their memory when PyTorch lets go of it.

    Between calls it keeps only what several recent ones have needed, so one large input leaves nothing behind.
    """

    def __init__(self, recording: bool = False) -> None:
        self.launches: list[tuple[Any, int]] | None = [] if recording else None
        """While recording, the kernels that ran. No memory that they used is then given back to the system."""
        self._kept: list[object] = []
        self._lock = threading.Lock()
        self._returned: deque[np.ndarray] = deque()  # filled by finalisers, which must not wait for the lock
        self._lent: dict[int, tuple[object, np.ndarray]] = {}
        self._free: list[np.ndarray] = []  # oldest first
        self._per_thread = threading.local()
        self._held = self._in_use = self._most_in_use = 0
        self._calls_running = self._latest_peak = 0
        self._peaks: deque[int] = deque(maxlen=_CALLS_REMEMBERED)
        self._allowed = math.inf  # between calls

    @contextmanager
    def during_a_call(self) -> Iterator[None]:
        """A call's backward pass counts towards the next call's peak."""
        with self._lock:
            self._calls_running += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls_running -= 1
                if not self._calls_running:
                    self._peaks.append(self._latest_peak)
                    self._latest_peak = 0
                    usual = min(heapq.nlargest(_CALLS_THAT_MAKE_A_HABIT, [*self._peaks, 0]))
                    self._allowed = max(_ALWAYS_KEPT, _SLACK * usual)
                    self._most_in_use = max(self._peaks)
                    self._trim(self._allowed)

    def _give_back(self, view: "weakref.ref[np.ndarray]") -> None:
        self._returned.append(self._lent.pop(id(view))[1])
        if self._held > self._allowed and not self._calls_running and self._lock.acquire(blocking=False):
            try:
                self._trim(self._allowed)
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            self._free.append(self._returned.popleft())
            self._in_use -= len(self._free[-1])

    def _trim(self, most: float) -> None:
        self._collect()
        while self.launches is None and self._free and self._held > most:
            self._held -= len(self._free.pop(0))

    def empty(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size < _SMALLEST_KEPT:
            return self.keep(torch.empty(shape, dtype=torch.float32, device="cpu"))
        with self._lock:
            buffer = self._take(size)
        view = buffer[:size].reshape(shape)
        watch = weakref.ref(view, self._give_back)
        self._lent[id(watch)] = watch, buffer
        return torch.from_numpy(view)

    def scratch(self, size: int) -> Tensor:
        """For one kernel's run. Each calling thread keeps its own, unless it is too large to keep for good."""
        if size > _LARGEST_OWN_SCRATCH:
            return self.empty(size)
        held, kept = getattr(self._per_thread, "scratch", (-1, None))
        if held < size:
            self._per_thread.scratch = size, (kept := self.keep(torch.from_numpy(_aligned(size))))
        return kept  # type: ignore[return-value]

    def keep[Kept](self, memory: Kept) -> Kept:
        """For what a recorded kernel reads, other than the large buffers."""
        if self.launches is not None:
            self._kept.append(memory)
        return memory

    def _take(self, size: int) -> np.ndarray:
        self._collect()
        # Where a new buffer would push an old one out, and so on for ever, any fit will do.
        tightest = math.inf if self._held + size > _SLACK * self._most_in_use else size * _LOOSEST_FIT
        chosen = None
        for index, length in enumerate(map(len, self._free)):
            if size <= length <= tightest:  # of equals the latest, which is the likeliest to be in the cache still
                chosen = index
                tightest = length
        if chosen is None:
            buffer = _aligned(size)
            self._held += size
        else:
            buffer = self._free.pop(chosen)
        self._in_use += len(buffer)
        self._latest_peak = max(self._latest_peak, self._in_use)
        self._most_in_use = max(self._most_in_use, self._in_use)
        if self._held > _SLACK * self._most_in_use:
            self._trim(_SLACK * self._most_in_use)
        return buffer


class Resources(NamedTuple):
    """What one layer runs with."""

    workspace: Workspace
    precision: str
    prepared: dict[Any, Any] | None
    """What has been worked out from a frozen layer's weights. None for a layer whose weights may change."""
    even: Container[tuple[int, bool]] = ()
    """The blocks of this call whose weights are known to suit int16 as they are: each one's id, and `backward`."""

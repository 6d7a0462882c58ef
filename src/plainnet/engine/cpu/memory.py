"""Reuse large buffers, because a fresh one costs a page fault for every few kilobytes."""

import math
import threading
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_SMALLEST_KEPT = 1 << 14  # floats; the C allocator reuses smaller blocks by itself
_CACHE_LINE = 16  # floats
_LOOSEST_FIT = 2  # a buffer serves requests down to half its size
_SLACK = 1.5  # what may be held, as a multiple of the most that was ever in use at once


class Workspace:
    """Hands out float32 tensors, and takes back their memory when PyTorch lets go of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._returned: deque[np.ndarray] = deque()  # filled by finalisers, which must not wait for the lock
        self._free: list[np.ndarray] = []  # oldest first
        self._in_use = self._most_in_use = 0

    def empty(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size < _SMALLEST_KEPT:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        with self._lock:
            buffer = self._take(size + _CACHE_LINE)
        start = -buffer.ctypes.data // buffer.itemsize % _CACHE_LINE
        view = buffer[start : start + size].reshape(shape)
        weakref.finalize(view, self._returned.append, buffer).atexit = False
        return torch.from_numpy(view)

    def _take(self, size: int) -> np.ndarray:
        while self._returned:
            self._free.append(self._returned.popleft())
            self._in_use -= self._free[-1].size
        fitting = [index for index, free in enumerate(self._free) if size <= free.size <= size * _LOOSEST_FIT]
        if fitting:  # the tightest, and of those the one most likely to be in the cache still
            buffer = self._free.pop(min(reversed(fitting), key=lambda index: self._free[index].size))
        else:
            buffer = np.empty(size, np.float32)  # NumPy asks the system for huge pages
        self._in_use += buffer.size
        self._most_in_use = max(self._most_in_use, self._in_use)
        while self._in_use + sum(free.size for free in self._free) > _SLACK * self._most_in_use:
            del self._free[0]
        return buffer

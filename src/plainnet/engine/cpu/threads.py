"""Run a kernel's tasks on PyTorch's own threads, through `torch_parallel_for` of its stable C interface.

A second pool would fight PyTorch's for the cores, since idle OpenMP threads spin.
"""

import ctypes
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple, get_type_hints

import torch

from plainnet.engine.cpu.memory import Workspace
from plainnet.kernels.jit import Kernel
from plainnet.kernels.worker import ADDRESS, FIRST_LAUNCH, NEXT_TASK, NEXT_WORKER, SCRATCH, SCRATCH_SIZE, TASKS, worker

# Elsewhere a library's symbols are also found through any other that links it.
_parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]  # begin, end, grain, function, data


class Launch(NamedTuple):
    """Tasks 0 to `tasks` - 1 of a job. Each thread gets `scratch_size` floats of its own."""

    kernel: Kernel
    job: tuple[Any, ...]
    tasks: int
    scratch_size: int = 0


@cache
def _holds_only_integers(kind: type) -> bool:
    return kind is tuple or set(get_type_hints(kind).values()) == {int}


def _append_words(job: tuple[Any, ...], words: list[int]) -> list[int]:
    for field in job:
        kind: type = type(field)
        if kind is int or kind is bool:
            words.append(field)
        elif field is None:
            words.append(0)
        elif kind is float:
            words += array("q", array("d", [field]).tobytes())
        elif not isinstance(field, tuple):
            words.append(field.data_ptr())
        elif _holds_only_integers(kind):
            words += field
        else:
            _append_words(field, words)
    return words


def run(kernel: Kernel, job: tuple[Any, ...], tasks: int, workspace: Workspace, scratch_size: int = 0) -> None:
    run_together([Launch(kernel, job, tasks, scratch_size)], workspace)


def run_together(launches: Sequence[Launch], workspace: Workspace) -> None:
    """For jobs that do not depend on each other. Tasks start in order, so small ones fill in behind large ones."""
    if not launches:
        return
    words, threads, scratch = _packed(launches, workspace)
    if workspace.launches is not None:
        workspace.launches.append((words, threads))
    if _queue.waiting is None:
        start(words, threads)
    else:
        _queue.waiting.append((words, threads, scratch, launches))  # which keeps all their memory


def run_now(launches: Sequence[Launch], workspace: Workspace) -> None:
    """For work on weights alone. It is neither queued nor recorded."""
    words, threads, _scratch = _packed(launches, workspace)
    start(words, threads)


class _Queue(threading.local):
    waiting: list[tuple[Any, ...]] | None = None


_queue = _Queue()


def queued[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function's kernels run as it returns, so it must not read what they write.

    A kernel pushes Python out of the caches, so Python is quicker in one stretch than between kernels.
    """

    @wraps(function)
    def queueing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        outer = _queue.waiting
        waiting: list[tuple[Any, ...]] = []
        _queue.waiting = waiting
        try:
            result = function(*args, **kwargs)
        finally:
            _queue.waiting = outer
        for launch in waiting:
            start(launch[0], launch[1])
        return result

    return queueing


def _packed(launches: Sequence[Launch], workspace: Workspace) -> tuple["array[int]", int, Any]:
    """The worker's words, the threads to use, and the scratch that the words point to."""
    words = [0] * FIRST_LAUNCH
    for kernel, job, tasks, scratch_size in launches:
        own = _append_words(job, [])
        words[TASKS] += tasks
        words[SCRATCH_SIZE] = max(words[SCRATCH_SIZE], scratch_size)
        words += (words[TASKS], kernel.address, len(own), *own)
    threads = torch.get_num_threads() if words[TASKS] > 1 else 1
    scratch = workspace.scratch(threads * words[SCRATCH_SIZE])
    words[SCRATCH] = scratch.data_ptr()
    return array("q", words), threads, scratch


def start(words: "array[int]", threads: int) -> None:
    words[NEXT_TASK] = words[NEXT_WORKER] = 0
    words[ADDRESS] = words.buffer_info()[0]
    if _parallel_for(0, threads, 1, worker.address, words[ADDRESS]):
        raise RuntimeError("PyTorch could not start its threads.")

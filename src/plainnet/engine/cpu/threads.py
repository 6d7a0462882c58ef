"""Run a kernel's tasks on PyTorch's own threads, through `torch_parallel_for` of its stable C interface.

A second pool would fight PyTorch's for the cores, since idle OpenMP threads spin. Threads claim tasks as they come
free, and no task's result depends on which thread ran it.
"""

import ctypes
import sys
from array import array
from functools import cache
from typing import Any, get_type_hints

import torch
from numba import types

from plainnet.engine.cpu.jit import Kernel
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.simd import call_kernel, floats_at, take_ticket

_NEXT_TASK, _NEXT_WORKER, _TASKS, _KERNEL, _JOB, _SCRATCH, _SCRATCH_SIZE = range(7)


def _work(begin: int, end: int, words: Any) -> None:
    scratch = floats_at(words[_SCRATCH]) + take_ticket(words, _NEXT_WORKER) * words[_SCRATCH_SIZE]
    task = take_ticket(words, _NEXT_TASK)
    while task < words[_TASKS]:
        call_kernel(words[_KERNEL], words[_JOB], task, scratch)
        task = take_ticket(words, _NEXT_TASK)


_worker = Kernel(_work, types.void(types.int64, types.int64, types.CPointer(types.int64)))

# Elsewhere a library's symbols are also found through any other that links it.
_parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]  # begin, end, grain, function, data


@cache
def _holds_only_integers(kind: type) -> bool:
    return kind is tuple or set(get_type_hints(kind).values()) == {int}


def _append_words(job: tuple[Any, ...], words: list[int]) -> list[int]:
    for field in job:
        if isinstance(field, int):
            words.append(field)
        elif not isinstance(field, tuple):
            words.append(0 if field is None else field.data_ptr())
        elif _holds_only_integers(field.__class__):
            words += field
        else:
            _append_words(field, words)
    return words


def run(kernel: Kernel, job: tuple[Any, ...], tasks: int, workspace: Workspace, scratch_size: int = 0) -> None:
    """Call `kernel` for tasks 0 to `tasks` - 1. Each thread gets `scratch_size` floats of its own."""
    threads = torch.get_num_threads() if tasks > 1 else 1
    scratch = workspace.scratch(threads * scratch_size) if scratch_size else None
    counters = (0, 0, tasks, kernel.code.address, 0, scratch, scratch_size)
    words = array("q", _append_words(job, _append_words(counters, [])))
    if workspace.launches is not None:
        workspace.launches.append((words, threads))
    start(words, threads)


def start(words: "array[int]", threads: int) -> None:
    """`words` are the threads' counters and settings, and then the job."""
    address = words.buffer_info()[0]
    words[_NEXT_TASK] = words[_NEXT_WORKER] = 0
    words[_JOB] = address + (_SCRATCH_SIZE + 1) * words.itemsize
    if _parallel_for(0, threads, 1, _worker.code.address, address):
        raise RuntimeError("PyTorch could not start its threads.")

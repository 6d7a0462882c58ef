"""Run a kernel's tasks on PyTorch's own threads.

A second pool would fight PyTorch's for the cores, since idle OpenMP threads spin. Threads claim tasks as they come
free, and no task's result depends on which thread ran it.
"""

import ctypes
from array import array
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, get_type_hints

import torch
from numba import types

from plainnet.engine.cpu.jit import Compiled
from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.cpu.simd import call_kernel, floats_at, take_ticket

_NEXT_TASK, _NEXT_WORKER, _TASKS, _KERNEL, _JOB, _SCRATCH, _SCRATCH_SIZE = range(7)
_WORDS = ctypes.POINTER(ctypes.c_int64)


def _work(team: Any) -> None:
    scratch = floats_at(team[_SCRATCH]) + take_ticket(team, _NEXT_WORKER) * team[_SCRATCH_SIZE]
    task = take_ticket(team, _NEXT_TASK)
    while task < team[_TASKS]:
        call_kernel(team[_KERNEL], team[_JOB], task, scratch)
        task = take_ticket(team, _NEXT_TASK)


_worker = Compiled(_work, types.void(types.CPointer(types.int64)))


@cache
def _openmp_parallel() -> Any:
    """The entry point of the OpenMP library that PyTorch links, or None where it has no such symbol."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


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


def run(kernel: Compiled, job: tuple[Any, ...], tasks: int, workspace: Workspace, scratch_size: int = 0) -> None:
    """Call `kernel` for tasks 0 to `tasks` - 1. Each thread gets `scratch_size` floats of its own."""
    threads = torch.get_num_threads() if tasks > 1 else 1  # the whole team: OpenMP ends threads that are left out
    scratch = workspace.scratch(threads * scratch_size) if scratch_size else None
    team = (0, 0, tasks, kernel.code.address, 0, scratch, scratch_size)
    words = array("q", _append_words(job, _append_words(team, [])))
    if workspace.launches is not None:
        workspace.launches.append((words, threads))
    start(words, threads)


def start(words: "array[int]", threads: int) -> None:
    """`words` are the team's counters and settings, and then the job."""
    address = words.buffer_info()[0]
    words[_NEXT_TASK], words[_NEXT_WORKER], words[_JOB] = 0, 0, address + (_SCRATCH_SIZE + 1) * words.itemsize
    team, worker = ctypes.cast(address, _WORDS), _worker.code
    if threads == 1:
        worker.ctypes(team)
    elif parallel := _openmp_parallel():
        parallel(worker.address, team, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(worker.ctypes, team)
            worker.ctypes(team)

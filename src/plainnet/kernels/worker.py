"""What each thread runs: it claims tasks as it comes free, and no task's result depends on which thread ran it.

Its words are the header below, and then for each launch: the number of tasks up to and including its own, its kernel,
the length of its job, and the job.
"""

from typing import Any

from numba import types

from plainnet.kernels.jit import Kernel
from plainnet.kernels.simd import call, floats_at, take_ticket

NEXT_TASK, NEXT_WORKER, ADDRESS, TASKS, SCRATCH, SCRATCH_SIZE, FIRST_LAUNCH = range(7)
_STOP, _KERNEL, _LENGTH, _JOB = range(4)


def _work(begin: int, end: int, words: Any) -> None:
    scratch = floats_at(words[SCRATCH]) + take_ticket(words, NEXT_WORKER) * words[SCRATCH_SIZE]
    launch = FIRST_LAUNCH
    first = 0
    task = take_ticket(words, NEXT_TASK)
    while task < words[TASKS]:
        while task >= words[launch + _STOP]:
            first = words[launch + _STOP]
            launch += _JOB + words[launch + _LENGTH]
        call(words[launch + _KERNEL], words[ADDRESS] + 8 * (launch + _JOB), task - first, scratch)
        task = take_ticket(words, NEXT_TASK)


worker = Kernel(_work, types.void(types.int64, types.int64, types.CPointer(types.int64)))

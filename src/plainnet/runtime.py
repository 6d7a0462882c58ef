"""The device, precision and threads that a job runs with."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from plainnet import processes
from plainnet.devices import choose_device
from plainnet.errors import PlainnetError
from plainnet.options import Runtime
from plainnet.parallel import shared

_MACHINE_IS_FULL = re.compile("can't allocate memory|not enough memory|bad[ _]alloc")  # POSIX, Windows, C++
_ACCELERATOR_IS_FULL = re.compile("out of memory|Invalid buffer size|_STATUS_ALLOC_FAILED")
_in_a_job = ContextVar("in_a_job", default=False)


def resolve[Asked: Runtime](runtime: Asked, explain: bool = False) -> Asked:
    """With the device, the threads and the processes that this machine gives it."""
    device = str(choose_device(runtime.device, explain))
    return replace(runtime, device=device, threads=choose_threads(runtime.threads), processes=processes.world().size)


def choose_threads(threads: int | None) -> int:
    """By default PyTorch's count, held to the cores that affinity and any quota allow. Processes split them."""
    if threads is not None:
        return threads
    cores = int(joblib.cpu_count())
    sharing = processes.world().on_this_machine
    if sharing > 1:  # torchrun sets PyTorch's count to 1
        return max(1, cores // sharing)
    return min(torch.get_num_threads(), cores)


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """To the device, without waiting for the work that a CUDA card has queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def own_random_state(name: str) -> AbstractContextManager[None]:
    """Put the generators of the CPU and of this device back afterwards."""
    device = torch.device(name)
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def computing(runtime: Runtime) -> Iterator[None]:
    """Set PyTorch's global state for one job, and put it back afterwards."""
    with ExitStack() as undo:
        # A job within a job restores the outer one's settings. Of several threads' jobs, the last restores them.
        undo.enter_context(_restoring_settings() if _in_a_job.get() else shared(_restoring_settings))
        undo.callback(_in_a_job.reset, _in_a_job.set(True))
        undo.callback(torch.set_num_threads, torch.get_num_threads())  # each thread has a count of its own
        torch.set_num_threads(choose_threads(runtime.threads))
        torch.backends.cudnn.conv.fp32_precision = "ieee" if runtime.precision == "exact" else "tf32"  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = runtime.precision == "fast"
        with advising_on_memory("Close other programs, or use a smaller network, size or scale."):
            yield


@contextmanager
def _restoring_settings() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    threads = torch.get_num_threads()
    arithmetic = cudnn.conv.fp32_precision
    search = cudnn.benchmark
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        cudnn.conv.fp32_precision = arithmetic
        cudnn.benchmark = search


@contextmanager
def advising_on_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_the_cards = isinstance(error, torch.OutOfMemoryError) or _ACCELERATOR_IS_FULL.search(str(error))
        if not (is_the_cards or isinstance(error, MemoryError) or _MACHINE_IS_FULL.search(str(error))):
            raise
        raise PlainnetError(f"The {'accelerator' if is_the_cards else 'machine'} ran out of memory. {cure}") from error

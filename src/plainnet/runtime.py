"""The device, precision and thread count that a job runs with."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import joblib
import numpy as np
import torch
from torch import Tensor

from plainnet import processes
from plainnet.engine import PRECISIONS
from plainnet.errors import PlainnetError, check_choice

MOST_THREADS = 1024


def choose_device(name: str) -> torch.device:
    """`auto` is the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise PlainnetError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, mps.") from None
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise PlainnetError(f"PyTorch finds no {name} device on this machine. Use --device cpu.")
    return device


def choose_threads(threads: int | None) -> int:
    """By default PyTorch's count, held to the cores that affinity and any quota allow. Processes split them."""
    if threads is not None:
        if not 1 <= threads <= MOST_THREADS:
            raise PlainnetError(f"threads must be between 1 and {MOST_THREADS}, not {threads}.")
        return threads
    cores, sharing = int(joblib.cpu_count()), processes.team().on_this_machine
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
def computing(precision: str, threads: int | None) -> Iterator[None]:
    """Set PyTorch's global state for one job, and put it back afterwards."""
    check_choice("precision", precision, PRECISIONS)
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    earlier_threads, earlier_arithmetic = torch.get_num_threads(), convolutions.fp32_precision
    torch.set_num_threads(choose_threads(threads))
    convolutions.fp32_precision = "ieee" if precision == "exact" else "tf32"
    earlier_search, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, precision == "fast"
    try:
        with advising_on_memory("Close other programs, or use a smaller network, size or scale."):
            yield
    finally:
        torch.backends.cudnn.benchmark = earlier_search
        torch.set_num_threads(earlier_threads)
        convolutions.fp32_precision = earlier_arithmetic


@contextmanager
def advising_on_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_the_cards = isinstance(error, torch.OutOfMemoryError)
        if not (is_the_cards or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise PlainnetError(f"The {'accelerator' if is_the_cards else 'machine'} ran out of memory. {cure}") from error

"""A model of how the engine would do on many cores. Its figures are modelled, not measured.

    python benchmarks/many_cores.py [--only NAME ...] [--precision fast] [--turns 5]

Work is planned for so many threads and run on one, and each task is timed. The tasks of a launch are then dealt in
order to whichever core comes free. PyTorch's operations are cut into equal shares, as it cuts them, and all else is
serial. Cores are taken to have all the bandwidth that they want, so real machines will do worse.
"""

import argparse
import ctypes
import heapq
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from trainer_steps import make_trainer, our_steps

import plainnet
from plainnet.engine.cpu import threads
from plainnet.kernels.worker import ADDRESS, NEXT_TASK, NEXT_WORKER, TASKS, worker

MACHINES = {"8 cores": [1] * 8, "16 cores": [1] * 16, "16, half at half speed": [1] * 8 + [0.5] * 8}
SECONDS_TO_LAUNCH = 1e-5  # to wake the threads, and to wait for them all
SHORTEST_SHARE = 2e-5  # seconds: about the 32,768 values below which PyTorch does not share work out
Step = Callable[[], object]


class Timing(NamedTuple):
    launches: list[list[float]]
    """Each task's seconds."""
    operations: list[float]
    """Those of PyTorch's that are long enough to share."""
    serial: float

    def on(self, speeds: Sequence[float]) -> float:
        """The seconds on cores of these speeds, the fastest first."""
        total = self.serial + SECONDS_TO_LAUNCH * (len(self.launches) + len(self.operations)) * (len(speeds) > 1)
        for seconds in self.operations:
            shares = min(len(speeds), int(seconds / SHORTEST_SHARE))
            total += seconds / shares / speeds[shares - 1]
        for tasks in self.launches:
            cores = [(0.0, -speed) for speed in speeds]
            for seconds in tasks:
                free, negated = cores[0]
                heapq.heapreplace(cores, (free - seconds / negated, negated))
            total += max(cores)[0]
        return total


def long_operations(step: Step) -> list[float]:
    """From a run of its own, as profiling slows all else."""
    with torch.profiler.profile() as profile:
        step()
    seconds = (event.self_cpu_time_total / 1e6 for event in profile.events() if event.name.startswith("aten::"))
    return [each for each in seconds if each >= 2 * SHORTEST_SHARE]


def time_tasks(step: Step) -> tuple[list[list[float]], float]:
    """And the seconds between the launches."""
    work = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(worker.address)
    launches = []
    inside = 0.0

    def one_by_one(words: Sequence[int], _: int) -> None:
        nonlocal inside
        entered = time.perf_counter()
        words[ADDRESS] = address = words.buffer_info()[0]
        launches.append(tasks := [])
        for task in range(words[TASKS]):  # which leaves TASKS as it was
            words[NEXT_TASK], words[NEXT_WORKER], words[TASKS] = task, 0, task + 1
            started = time.perf_counter()
            work(0, 1, address)
            tasks.append(time.perf_counter() - started)
        inside += time.perf_counter() - entered

    with mock.patch.object(threads, "start", one_by_one):
        started = time.perf_counter()
        step()
        return launches, time.perf_counter() - started - inside


def planned_for(cores: int, function: Callable[[Step], object], step: Step) -> object:
    with mock.patch.object(torch, "get_num_threads", lambda: cores):
        return function(step)


def plain_step(precision: str) -> Step:
    net = plainnet.accelerate(plainnet.build("vgg16_cifar"), precision)
    optimiser = torch.optim.SGD(net.parameters(), 1e-3, 0.9, fused=True)
    images = torch.randn(128, 3, 32, 32)
    labels = torch.randint(10, (128,))

    def step() -> None:
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def commands_step(precision: str) -> Step:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "noise.npz"
        np.savez(file, images=random.integers(256, size=(2500, 32, 32, 3), dtype=np.uint8), labels=np.arange(2500) % 10)
        request = {"batch_size": 500, "mirror": True, "colour_jitter": 0.15, "cutout": 8, "precision": precision}
        return partial(
            next, our_steps(make_trainer(file, arch="vgg16_cifar", device="cpu", layer_schedule=False, **request), 0.5)
        )


def inference(images: int, precision: str) -> Step:
    net = plainnet.accelerate(plainnet.load("vgg16", "cpu").net, precision, frozen=True)
    return torch.no_grad()(partial(net, torch.randn(images, 3, 224, 224)))


CASES = {
    "step": ("`vgg16_cifar` step with SGD, batch 128", plain_step),
    "train": ("A step of `plainnet train`, with its loader and Muon, batch 500", commands_step),
    "vgg16-1": ("VGG16 inference, batch 1", partial(inference, 1)),
    "vgg16-16": ("VGG16 inference, batch 16", partial(inference, 16)),
}


def model(step: Step, turns: int) -> list[str]:
    counts = {1, *map(len, MACHINES.values())}
    for cores in [*counts] * 2:  # to plan, and to record what is replayed
        planned_for(cores, lambda step: step(), step)
    operations = long_operations(step)
    gains = {name: [] for name in MACHINES}
    serial_shares = []
    for _ in range(turns):
        timings = {}
        for cores in counts:
            launches, between = planned_for(cores, time_tasks, step)
            timings[cores] = Timing(launches, operations, between - sum(operations))
        alone = timings[1].on([1])
        serial_shares.append(timings[1].serial / alone)
        for name, speeds in MACHINES.items():
            gains[name].append(alone / timings[len(speeds)].on(speeds))
    spreads = [f"{statistics.median(own):.1f}x ({min(own):.1f} to {max(own):.1f})" for own in gains.values()]
    return [*spreads, f"{statistics.median(serial_shares):.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--precision", default="fast")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Modelled speed over one core |", " | ".join([*MACHINES, "Serial share"]), "|")
    print("| --- " * (len(MACHINES) + 2) + "|")
    for title, make_step in map(CASES.get, options.only):
        print("|", " | ".join([title, *model(make_step(options.precision), options.turns)]), "|", flush=True)


if __name__ == "__main__":
    main()

"""Time a training step (forward, backward, SGD) with and without `plainnet.accelerate`, both in float32.

    python benchmarks/training_step.py [--arch vgg16_cifar] [--batch 128 500]

The two take turns, each turn in a fresh process so that its peak memory is its own. Linux and macOS.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import plainnet
from plainnet.nets.architectures import find_architecture

WARM_UP_STEPS = 2


def take_turn(accelerated: bool, arch: str, batch: int, steps: int) -> tuple[list[float], float]:
    """Seconds for each step, and the process's peak resident megabytes."""
    torch.manual_seed(0)
    net, side = plainnet.build(arch, classes=10), find_architecture(arch).size
    images, labels = torch.randn(batch, 3, side, side), torch.randint(10, (batch,))
    if accelerated:
        net = plainnet.accelerate(net)
    else:
        net, images = net.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    seconds = []
    for _ in range(WARM_UP_STEPS + steps):
        started = time.perf_counter()
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds[WARM_UP_STEPS:], peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="vgg16_cifar")
    parser.add_argument("--batch", type=int, nargs="+", default=[128, 500])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each turn")
    options = parser.parse_args()

    print(f"{options.arch}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads, median step\n")
    print("| Batch | PyTorch, images/s | plainnet, images/s | Speed | PyTorch, MB | plainnet, MB | Memory |")
    print("| --- " * 7 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        processes.submit(take_turn, True, options.arch, 2, 0).result()  # fills the kernel cache
        for batch in options.batch:
            turns = {False: [], True: []}
            for accelerated in [False, True] * options.turns:
                turn = processes.submit(take_turn, accelerated, options.arch, batch, options.steps)
                turns[accelerated].append(turn.result())
            stock, ours = (batch / statistics.median(s for times, _ in side for s in times) for side in turns.values())
            stock_peak, our_peak = (statistics.median(peak for _, peak in side) for side in turns.values())
            print(
                f"| {batch} | {stock:.1f} | {ours:.1f} | {ours / stock:.2f}x "
                f"| {stock_peak:.0f} | {our_peak:.0f} | {our_peak / stock_peak:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()

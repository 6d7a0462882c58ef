"""Look for any case in which `accelerate` is slower than the module that it was given.

    python benchmarks/sweep.py [--arch NAME ...] [--sizes N ...] [--batches N ...] [--most-work 25]

Each architecture, size and batch is timed in inference and in a forward and backward pass, unfrozen.
To hold both sides to AVX2, set:

    NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma
    ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 ATEN_CPU_CAPABILITY=avx2
"""

import argparse
import itertools
import statistics
from functools import partial

import torch
from turns import speed, step

import plainnet
from plainnet.nets.architectures import ARCHITECTURES
from plainnet.nets.layers import minimum_size
from plainnet.nets.summary import summarise

MOST_BYTES = 8e9


def ratios(net: torch.nn.Module, images: torch.Tensor, training: bool) -> list[float]:
    """The stock module's time over that of `exact` and of `fast`."""
    stock = partial(step, net.train(training), images)
    return [speed(stock, partial(step, plainnet.accelerate(net, each), images)) for each in ("exact", "fast")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", nargs="+", default=list(ARCHITECTURES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[32, 64, 224, 1024])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 32, 256])
    parser.add_argument("--most-work", type=float, default=25, help="leave out cases of more billions of multiply-adds")
    options = parser.parse_args()
    found = {}
    for name in options.arch:
        net = plainnet.build(name)
        for size, batch, training in itertools.product(options.sizes, options.batches, (False, True)):
            if size < minimum_size(net.describe()):
                continue
            costs = summarise(net.describe(), size)
            work = costs.multiply_adds * batch * (3 if training else 1)
            if work <= options.most_work * 1e9 and costs.activation_bytes * batch <= MOST_BYTES:
                case = f"{name}, {size} px, batch {batch}, {'training' if training else 'inference'}"
                found[case] = ratios(net, torch.randn(batch, 3, size, size), training)
                print("{}: exact {:.2f}x, fast {:.2f}x".format(case, *found[case]), flush=True)
    worst = min(found, key=lambda case: min(found[case]))
    exact, fast = (statistics.median(column) for column in zip(*found.values(), strict=True))
    print(
        f"\n{len(found)} cases. Median: exact {exact:.2f}x, fast {fast:.2f}x. Worst: {min(found[worst]):.2f}x ({worst})"
    )


if __name__ == "__main__":
    main()

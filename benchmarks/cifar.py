"""Accuracy against time: whole `plainnet train` commands, each beside the stock epoch of that moment.

    python benchmarks/cifar.py DATA [--arch vgg16_cifar] [--epochs N] [--seeds 0 1 2]
    python benchmarks/cifar.py --plot

Runs are added to docs/cifar.csv, and one that is there already is not repeated: after changing a recipe,
delete its rows. `--plot` draws those whose DATA is called cifar10 in docs/cifar.svg.
"""

import argparse
import csv
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from llvmlite.binding import get_host_cpu_name
from whole_process import timed_training

import plainnet

TABLE = Path(__file__).parents[1] / "docs" / "cifar.csv"
PUBLISHED = {"92.64%: this network after 350 epochs": 92.64, "94.16%: a larger head, 200 epochs": 94.16}


def stock_epoch() -> float:
    """Seconds for 50,000 images of vgg16_cifar in PyTorch: float32, channels last, SGD, batch 128."""
    net = plainnet.build("vgg16_cifar").to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(net.parameters(), 0.01, 0.9, weight_decay=5e-4)
    seconds = []
    x = torch.randn(128, 32, 32, 3).permute(0, 3, 1, 2)
    labels = torch.randint(10, (128,))
    for _ in range(7):
        started = time.perf_counter()
        torch.nn.functional.cross_entropy(net(x), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[2:]) * 50_000 / 128


def recorded() -> list[dict[str, str]]:
    return list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []


def measure(data: str, arch: str, epochs: int | None, seed: int) -> None:
    run = {"data": Path(data).name, "arch": arch, "epochs": str(epochs or "default"), "seed": str(seed)}
    if any(run.items() <= row.items() for row in recorded()):
        return
    before = stock_epoch()
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--epochs", epochs] if epochs else []
        result, seconds = timed_training(data, "--arch", arch, "--seed", seed, "--out", f"{scratch}/run", *flags)
    times = {"seconds": round(seconds), "stock_epoch": round((before + stock_epoch()) / 2)}
    rows = [*recorded(), run | {"top1": result["top1"]} | times | {"processor": get_host_cpu_name()}]
    TABLE.write_text("".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *(row.values() for row in rows)]))


def plot() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "plainnet", "font.size": 9})
    runs = defaultdict(list)
    for row in recorded():
        if (row["data"], row["arch"]) == ("cifar10", "vgg16_cifar"):
            runs[row["epochs"]].append((float(row["seconds"]) / float(row["stock_epoch"]), 100 * float(row["top1"])))
    means = {epochs: tuple(map(statistics.mean, zip(*own, strict=True))) for epochs, own in runs.items()}
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*sorted(means.values()), strict=True), "o-", color="C0")
    for epochs, point in means.items():
        axes.plot(*zip(*runs[epochs], strict=True), ".", color="C0", alpha=0.4)
        label = f"{epochs} epochs" if epochs.isdigit() else epochs
        drop = 3 if point == min(means.values()) else 17  # the lowest has no room under it
        axes.annotate(label, point, xytext=(9, -drop), textcoords="offset points", color="C0")
    for label, top1 in PUBLISHED.items():
        axes.axhline(top1, color="grey", linestyle=":")
        x, side = (0.99, "right") if top1 < 93 else (0.01, "left")  # clear of the curve
        axes.text(x, top1 + 0.03, f"Published, {label}", ha=side, va="bottom", transform=axes.get_yaxis_transform())
    axes.set(xlabel="Time for the whole command, in epochs of stock PyTorch", ylabel="CIFAR-10 test accuracy, %")
    axes.set_xlim(0, 1.12 * axes.get_xlim()[1])
    axes.set_ylim(bottom=axes.get_ylim()[0] - 0.1)
    figure.savefig(TABLE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", default="cifar10")
    parser.add_argument("--arch", default="vgg16_cifar")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", action="store_true")
    options = parser.parse_args()
    if options.plot:
        plot()
    else:
        for seed in options.seeds:
            measure(options.data, options.arch, options.epochs, seed)


if __name__ == "__main__":
    main()

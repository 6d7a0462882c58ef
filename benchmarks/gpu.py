"""Time the CUDA path beside its peers, in about six minutes on an H100. Each result is printed as it comes.

    python benchmarks/gpu.py path/to/cifar10 [--only cifar throughput lpips processes] [--epochs N]

The peers need torchvision and lpips.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from unittest import mock

import torch
from generated_photos import make_tree
from trainer_steps import make_trainer, our_steps
from usual_loader import usual_loader
from whole_process import timed_training

import plainnet
from plainnet.data.preprocessing import Preprocessing
from plainnet.model.pytorch_files import read_pytorch_file
from plainnet.nets.architectures import find_architecture
from plainnet.nets.layers import unroll
from plainnet.nets.summary import summarise
from plainnet.options import Runtime
from plainnet.runtime import computing
from plainnet.training.train import Trainer

BATCH = 256
WARM_UP = 16
TURNS = 3
STEPS_IN_A_TURN = 16  # the usual loader's workers deliver in bursts of as many


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def turns(steps: Iterable[int]) -> list[float]:
    """Images a second in each turn. `steps` does the work, and yields how many images each step had."""
    steps = iter(steps)
    sum(itertools.islice(steps, WARM_UP))
    rates = []
    for _ in range(TURNS):
        started = now()
        images = sum(itertools.islice(steps, STEPS_IN_A_TURN))
        rates.append(images / (now() - started))
    return rates


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def cifar(options: argparse.Namespace, scratch: Path) -> None:
    flags = ["--arch", "vgg16_cifar", "--epochs", options.epochs]
    empty = {name: str(scratch / name) for name in ("PLAINNET_CACHE", "CUDA_CACHE_PATH")}
    os.environ.update(empty)
    for name in ("Cold", "Second"):
        result, seconds = timed_training(options.data, *flags, "--out", scratch / name)
        print(f"{name} command: {seconds:.1f} s, {result['top1']:.2%}")

    run_epoch = Trainer.run_epoch
    moments = []

    def timed_epoch(*arguments: object) -> object:
        moments.append(now())
        epoch = run_epoch(*arguments)
        moments.append(now())
        return epoch

    scores = []
    for seed in (0, *range(3)):  # the first warms the process
        moments.clear()
        with tempfile.TemporaryDirectory() as out, mock.patch.object(Trainer, "run_epoch", timed_epoch):
            request = {"arch": "vgg16_cifar", "epochs": options.epochs, "seed": seed, "quiet": True}
            scores.append(plainnet.train(options.data, out=out, **request).result.top1)
        print(f"Seed {seed}: {scores[-1]:.2%}, {moments[-1] - moments[0]:.2f} s of training")
    print(f"Mean of the warm runs: {statistics.mean(scores[1:]):.2%}")


def processes(options: argparse.Namespace, scratch: Path) -> None:
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={(cards := torch.cuda.device_count())}"
    if cards < 2:
        print("Several processes: not run, as that needs two cards")
        return
    flags = ["--arch", "vgg16_cifar", "--epochs", options.epochs, "--out", scratch / "shared"]
    result, seconds = timed_training(options.data, *flags, launcher=launcher)
    print(f"{cards} cards: {seconds:.1f} s, {result['top1']:.2%}")


def pytorch_steps(net: Callable, parameters: Iterable, batches: Iterable, layout: torch.memory_format) -> Iterator[int]:
    optimiser = torch.optim.SGD(parameters, 1e-4, 0.9, weight_decay=5e-4, fused=layout is torch.channels_last or None)
    for images, labels in batches:
        with torch.autocast("cuda", torch.bfloat16):
            logits = net(images.cuda(non_blocking=True).contiguous(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(logits, labels.cuda(non_blocking=True))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield len(labels)


def peers(name: str, classes: int, tree: Path) -> Iterator[tuple[str, list[float]]]:
    net = plainnet.build(name, classes).cuda()
    for relu in net.layers(torch.nn.ReLU).values():
        relu.inplace = True  # as in torchvision
    size = find_architecture(name).size
    loader = usual_loader(tree / "train", BATCH, size, images=BATCH * (WARM_UP + TURNS * STEPS_IN_A_TURN + 32))
    yield "usual script", turns(pytorch_steps(net, net.parameters(), loader, torch.contiguous_format))

    compiled = torch.compile(net.to(memory_format=torch.channels_last))
    images = torch.randn(BATCH, size, size, 3, device="cuda").permute(0, 3, 1, 2)
    ready = itertools.repeat((images, torch.randint(classes, (BATCH,), device="cuda")))
    for who, batches in (("compiled, with no loader", ready), ("compiled", loader)):
        yield who, turns(pytorch_steps(compiled, net.parameters(), batches, torch.channels_last))


def throughput(options: argparse.Namespace, scratch: Path) -> None:
    side = 8192
    square = torch.randn(side, side, device="cuda", dtype=torch.bfloat16)
    peak = 2 * side**2 * max(turns(len(square @ square) for _ in itertools.count()))
    print(f"Peak, in bfloat16 products: {peak / 1e12:.0f} TFLOP/s")
    classes = 100
    tree = make_tree(scratch / "photos", 6922, classes)  # 26 whole batches to train on
    for name in options.nets:
        with computing(Runtime(precision="fast")):
            rates = {"plainnet": turns(our_steps(make_trainer(tree, arch=name, recipe="paper", batch_size=BATCH)))}
            torch.cuda.empty_cache()
            rates |= peers(name, classes, tree)
            torch.cuda.empty_cache()
        table = find_architecture(name)
        work = 6 * summarise(unroll(table, classes), table.size).multiply_adds
        for who, own in rates.items():
            share = statistics.median(own) * work / peak
            speed = statistics.median(rates["plainnet"]) / statistics.median(own)
            print(f"{name}, {who}: {spread(own)} images a second, {share:.0%} of the peak; plainnet is {speed:.2f}x")


def metric_pair(precision: str) -> tuple[Callable, Callable]:
    """Theirs and ours, on the same untrained VGG16: the time does not depend on the weights."""
    import lpips as package

    theirs = package.LPIPS(net="vgg", pnet_rand=True, pretrained=False, verbose=False).cuda().requires_grad_(False)
    net = plainnet.build("vgg16", 2, dense=(1,)).cuda()
    net.features.load_state_dict({key.partition(".")[2]: value for key, value in theirs.net.state_dict().items()})
    preprocessing = Preprocessing(size=224)
    backbone = plainnet.Model(net=net, classes=["a", "b"], preprocessing=preprocessing)
    weights = Path(package.__file__).parent / "weights" / "v0.1" / "vgg.pth"
    theirs.load_state_dict(read_pytorch_file(weights).tensors, strict=False)

    def with_autocast(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "fast"):
            return theirs(a, b, normalize=True).flatten()

    return with_autocast, plainnet.LPIPS("vgg", weights, backbone=backbone, precision=precision)


def time_metric(metric: Callable, a: torch.Tensor, b: torch.Tensor) -> tuple[list[float], float]:
    """Pairs a second, and the most megabytes that a call adds."""
    rates = turns(len(torch.autograd.grad(metric(a, b).sum(), a)[0]) for _ in itertools.count())
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    torch.autograd.grad(metric(a, b).sum(), a)
    return rates, (torch.cuda.max_memory_allocated() - held) / 1e6


def lpips(options: argparse.Namespace, scratch: Path) -> None:
    """Both sides have PyTorch's defaults, so float32 convolutions use TF32."""
    for precision in ("exact", "fast"):
        theirs, ours = metric_pair(precision)
        for pairs, side in ((16, 256), (4, 1024), (64, 64), (1, 256)):
            a = torch.rand(pairs, 3, side, side, device="cuda", requires_grad=True)
            b = torch.rand_like(a)
            gap = (ours(a, b) / theirs(a, b) - 1).detach().abs().max()
            their_rates, their_memory = time_metric(theirs, a, b)
            our_rates, our_memory = time_metric(ours, a, b)
            speed = statistics.median(our_rates) / statistics.median(their_rates)
            print(
                f"LPIPS, {precision}, {pairs} x {side} px: {spread(our_rates)} pairs a second against "
                f"{spread(their_rates)}, {speed:.2f}x; {our_memory:,.0f} MB against {their_memory:,.0f}, "
                f"{our_memory / their_memory:.0%}; values within {gap:.0e}"
            )


def main() -> None:
    parts = {part.__name__: part for part in (cifar, throughput, lpips, processes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--epochs", type=int, default=13)
    parser.add_argument("--nets", nargs="+", default=["vgg16", "vgg16_bn", "alexnet_2012"])
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            parts[name](options, Path(scratch))


if __name__ == "__main__":
    main()

"""Check and time the CUDA path, in about ten minutes. Each result is printed as it comes.

    python benchmarks/gpu.py path/to/cifar10 [--only errors cifar processes throughput]

The usual script's loader needs torchvision; without it, that script gets synthetic batches, which flatters it.
`--device cpu --tiny` only shows that this file runs.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from generated_photos import make_tree
from usual_loader import images_a_second, usual_loader
from whole_process import timed_training

import plainnet
from plainnet.data.sources import read_dataset
from plainnet.nets.summary import summarise
from plainnet.runtime import computing, send
from plainnet.training.folder import RunFolder
from plainnet.training.loop import Trainer
from plainnet.training.run_data import decode

PARTS = ("errors", "cifar", "processes", "throughput")


def errors(options: argparse.Namespace, scratch: Path) -> None:
    for name, (precision, limit) in itertools.product(
        ("vgg11_cifar", "alexnet_cifar"), (("exact", 1e-4), ("fast", 0.05))
    ):
        net, x = plainnet.build(name).eval(), torch.randn(4, 3, 32, 32)
        expected = net(x)
        with computing(precision, None):
            found = plainnet.accelerate(net.to(options.device), precision)(x.to(options.device)).cpu()
        error = float(((found - expected).norm() / expected.norm()).detach())
        print(f"{name}, {precision}: logits within {error:.1e} of the CPU's", "" if error < limit else "FAILED")


def train_cifar(options: argparse.Namespace, run: Path, seed: int, *launcher: str) -> None:
    flags = ["--arch", "vgg16_cifar", "--seed", seed, "--device", options.device, "--out", run]
    flags += ["--epochs", 1, "--width", 0.125] * options.tiny
    result, seconds = timed_training(options.data, *flags, launcher=launcher)
    epochs = [row.seconds for row in RunFolder(run).read_history()]
    print(f"{run.name}: {result['top1']:.2%}. Command {seconds:.1f} s, epochs {sum(epochs):.1f} s", end="")
    print(f", or {len(epochs) * epochs[-1]:.1f} s at the last one's pace")


def cifar(options: argparse.Namespace, scratch: Path) -> None:
    for seed in range(1 if options.tiny else 3):
        train_cifar(options, scratch / f"seed-{seed}", seed)


def processes(options: argparse.Namespace, scratch: Path) -> None:
    if (cards := torch.cuda.device_count()) < 2:
        print("Several processes: not run, as that needs two cards")
        return
    train_cifar(options, scratch / f"{cards}-cards", 0, "-m", "torch.distributed.run", f"--nproc-per-node={cards}")


def rate(steps: Iterable[torch.Tensor], options: argparse.Namespace) -> float:
    count, warm_up = (1, 1) if options.tiny else (20, 6)

    def waited() -> Iterator[torch.Tensor]:
        for index, done in enumerate(steps, start=1):
            if index in (warm_up, warm_up + count) and options.device == "cuda":
                torch.cuda.synchronize()
            yield done

    return images_a_second(waited(), count, warm_up)


def pytorch_steps(net: torch.nn.Module, batches: Iterable, device: str) -> Iterator[torch.Tensor]:
    optimiser = torch.optim.SGD(net.parameters(), 1e-4, 0.9, weight_decay=5e-4)
    for images, labels in batches:
        with torch.autocast(device, torch.bfloat16):
            logits = net(images.to(device, non_blocking=True))
            loss = torch.nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield labels


def our_steps(trainer: Trainer) -> Iterator[torch.Tensor]:
    for epoch in itertools.count():
        for pixels, rows, whole in trainer.batches.epoch(epoch):
            trainer.stepper.step(pixels, send(trainer.train.labels[rows], trainer.device), whole, 0.01)
            yield rows


def throughput(options: argparse.Namespace, scratch: Path) -> None:
    device, (batch, files, side) = options.device, (4, 52, 256) if options.tiny else (256, 6922, 8192)
    square = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    peak = 2 * side**2 * rate((square @ square for _ in itertools.count()), options)
    print(f"Peak, in bfloat16 products: {peak / 1e12:.1f} TFLOP/s")
    tree = make_tree(scratch / "photos", files, 2 if options.tiny else 100)
    dataset, narrow = read_dataset(tree), {"width": 0.125, "dense": (16, 16)} if options.tiny else {}
    for name in ("vgg16", "vgg16_bn", "alexnet_2012"):
        net = plainnet.build(name, len(dataset.classes), **narrow).to(device)
        size, work = net.architecture.size, 6 * summarise(net.architecture, len(dataset.classes)).multiply_adds
        x, labels = torch.randn(batch, 3, size, size, device=device), torch.zeros(batch, device=device).long()
        has_loader = find_spec("torchvision") is not None
        loader = usual_loader(tree / "train", batch, size) if has_loader else itertools.repeat((x, labels))
        with computing("fast", None):
            rates = {
                "usual script" + ", synthetic" * (not has_loader): rate(pytorch_steps(net, loader, device), options)
            }
            net, x = net.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
            compiled = net if options.tiny else torch.compile(net)
            rates["compiled, synthetic"] = rate(pytorch_steps(compiled, itertools.repeat((x, labels)), device), options)
            request = {"arch": name, "recipe": "paper", "batch_size": batch, "device": device, **narrow}
            folder = RunFolder(plainnet.train(tree, epochs=1, out=scratch / name, quiet=True, **request).run)
            settings = folder.read_settings()
            settings = replace(settings, recipe=replace(settings.recipe, epochs=10_000))  # as long as a real run
            data = decode(dataset, folder.read_splits(len(dataset.images)), settings)
            trainer = Trainer(settings, list(dataset.classes), data.train, data.validation)
            rates["plainnet"] = rate(our_steps(trainer), options)
        for who, images in rates.items():
            print(f"{name}, {who}: {images:,.0f} images a second, {images * work / peak:.0%} of the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "with PyTorch", torch.__version__)
    with tempfile.TemporaryDirectory() as scratch:
        for part in (errors, cifar, processes, throughput):
            if part.__name__ in options.only:
                part(options, Path(scratch))


if __name__ == "__main__":
    main()

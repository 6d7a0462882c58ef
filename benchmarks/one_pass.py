"""The default run on one's own photos: its time beside one stock forward pass, its safeguards, and how it grows.

python benchmarks/one_pass.py speed path/to/flowers
python benchmarks/one_pass.py unfamiliar path/to/tiles path/to/flowers
python benchmarks/one_pass.py swapped path/to/flowers
python benchmarks/one_pass.py growth path/to/cifar10 --images 5000
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from whole_process import timed_training

import plainnet
from plainnet.data.sources import locate, read_dataset, read_listing
from plainnet.training.run_folder import RunFolder


def speed(options: argparse.Namespace, run: Path) -> None:
    """PyTorch's side has its images decoded and its network loaded already, and takes the quicker of its layouts."""
    result, ours = timed_training(options.data, "--out", run)
    public = plainnet.load("vgg16")
    images = public.inputs(public.preprocessing.pixels(read_listing(locate(options.data)).images))

    @torch.inference_mode()
    def seconds(layout: torch.memory_format, count: int = len(images)) -> float:
        net = public.net.to(memory_format=layout)
        batches = images[:count].contiguous(memory_format=layout).split(16)
        started = time.perf_counter()
        for batch in batches:
            net(batch)
        return time.perf_counter() - started

    theirs = seconds(min(torch.contiguous_format, torch.channels_last, key=lambda layout: seconds(layout, 32)))
    megabytes = (run / "model.safetensors").stat().st_size / 1e6
    print(
        f"{result['top1']:.1%} in {ours:.1f} s and {megabytes:.0f} MB: {ours / theirs:.2f} of PyTorch's {theirs:.1f} s"
    )


def unfamiliar(options: argparse.Namespace, run: Path) -> None:
    model = plainnet.train(options.data, test=0.3, seed=options.seed, out=run, quiet=True)
    sets = {
        "held-out images": RunFolder(run).read_splits().test_names,
        "foreign images": options.foreign,
        "blank frames": [np.full((224, 224, 3), grey, np.uint8) for grey in range(0, 256, 15)],
    }
    for name, images in sets.items():
        flags = [each["unfamiliar"] for each in model.predictions(images, precision="fast")]
        print(f"Unfamiliar: {np.mean(flags):.1%} of {len(flags)} {name}")


def swapped(options: argparse.Namespace, run: Path) -> None:
    dataset = read_dataset(locate(options.data))
    random = np.random.default_rng(options.seed)
    rows = random.choice(len(labels := dataset.labels.copy()), 20, replace=False)
    labels[rows] = (labels[rows] + random.integers(1, len(dataset.classes), 20)) % len(dataset.classes)
    result = plainnet.train((dataset.names, labels), out=run, quiet=True).result
    found = {each["path"] for each in result.suspects} & {dataset.names[row] for row in rows}
    print(f"{len(found)} of 20 swapped labels are among the {len(result.suspects)} suspects")


def growth(options: argparse.Namespace, run: Path) -> None:
    """A class for every 20 images. At 72 pixels the pass is a tenth of its usual work, and all the rest is as usual."""
    listing = read_listing(locate(options.data))
    images = [plainnet.read_image(image) for image in listing.images[: options.images]]
    labels = np.argsort(np.argsort(listing.labels[: options.images], kind="stable")) // 20
    started = time.perf_counter()
    model = plainnet.train((images, labels), weights="vgg16", size=72, group="none", out=run, quiet=True)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{len(images):,} images in {len(model.classes):,} classes: {seconds:.0f} s and {peak:.1f} GB")


def main() -> None:
    parts = {part.__name__: part for part in (speed, unfamiliar, swapped, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data")
    parser.add_argument("foreign", nargs="?")
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options, Path(scratch, "run"))


if __name__ == "__main__":
    main()

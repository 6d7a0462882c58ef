"""Memory, disk and loading speed on a generated tree of ImageNet's shape. Linux.

    python benchmarks/imagenet.py FOLDER --peer path/to/python [--files 130000] [--scale 256,512]

FOLDER takes about 0.4 MB a file, with the decoded store. `--peer` is the Python of an environment with torchvision.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generated_photos import make_tree
from usual_loader import images_a_second
from whole_process import seconds_and_megabytes

from plainnet.data.batches import Batches
from plainnet.data.sources import read_dataset
from plainnet.training.run_folder import RunFolder
from plainnet.training.setup import Setup

BATCH = 128


def gigabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--files", type=int, default=130_000)
    parser.add_argument("--scale", default="256")
    options = parser.parse_args()
    os.environ["PLAINNET_CACHE"] = str(cache := options.folder / "cache")
    tree = make_tree(options.folder / "photos", options.files, min(1000, options.files // 26))

    started = time.perf_counter()
    dataset = read_dataset(str(tree.resolve()))
    print(f"Checking {options.files:,} files of {gigabytes(tree):.1f} GB: {time.perf_counter() - started:.0f} s")
    with tempfile.TemporaryDirectory() as scratch:
        # A narrow network, since its own memory and time do not depend on the number of images.
        flags = f"--arch alexnet --width 0.125 --dense 256,256 --recipe paper --epochs 1 --scale {options.scale}"
        run = RunFolder(Path(scratch, "run"))
        seconds, peak = seconds_and_megabytes(
            sys.executable, "-m", "plainnet", "train", tree, "--out", run.path, *flags.split()
        )
        epoch = run.read_history()[0].seconds
        settings = run.read_settings()
        splits = run.read_splits().checked(len(dataset.images), run.splits_file)
        pixels = Setup(settings, dataset, splits, None).load_images()["train"]
    print(f"Training: {seconds:.0f} s, of which the epoch took {epoch:.0f} s. Peak memory: {peak:,.0f} MB")
    written = [file.stat().st_mtime for file in cache.glob("stores/*/*") if not file.suffix]
    rate = len(pixels) * (1 - 1 / len(written)) / (max(written) - min(written))
    print(f"The store: {gigabytes(cache / 'stores'):.1f} GB, built at {rate:,.0f} images a second")

    batches = Batches(pixels, settings.preprocessing, settings.recipe.augmentation, BATCH, seed=1)
    ours = [
        images_a_second((settings.preprocessing.normalise(b.pixels, in_place=True) for b in batches.epoch(0)), 60)
        for _ in range(2)
    ]
    scale = "0" if "," in options.scale else options.scale
    peer = [options.peer, Path(__file__).with_name("usual_loader.py"), tree / "train", str(BATCH), scale]
    theirs = map(float, subprocess.check_output(peer).split())
    for name, own, other in zip(("first pass", "from the system's cache"), ours, theirs, strict=True):
        print(
            f"Images a second, {name}: {own:,.0f} against torchvision's {other:,.0f} ({own / other:.1f}x)", flush=True
        )


if __name__ == "__main__":
    main()

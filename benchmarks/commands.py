"""Whole commands with the public VGG16, each beside the usual torchvision script. Both are float32. Linux.

    python benchmarks/commands.py path/to/flowers [--sizes 50 500] [--only predict explain]

Run it where torchvision, lpips, onnx and onnxruntime are installed, so that both sides have one PyTorch.
"""

import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from cases import Inputs, inputs, print_headings, print_row
from PIL import Image, ImageOps
from whole_process import seconds_and_megabytes

EPOCHS = 3
PAIR_SIDE = 128
TURNS = 3
LONGEST_REPEATED = 15  # seconds
PLAINNET = (sys.executable, "-m", "plainnet")


class Stopped(NamedTuple):
    """Stands for a copy of a run as it was when its folder appeared."""

    run: Path


def cases(given: Inputs) -> Iterator[tuple[str, list[object], list[object]]]:
    """A name, plainnet's arguments and the script's. `OUT` is a new path each time."""
    photos = {"1 photo": given.photo, "12 megapixels": given.phone_photo}
    folders = {f"{size} photos": folder for size, folder in given.folders.items()}
    for size, path in (photos | folders).items():
        yield f"predict, {size}", ["predict", "vgg16", path], ["predict", path]
    for size, path in list(folders.items())[-1:]:
        yield f"predict, {size}, against channels last", ["predict", "vgg16", path], ["predict_channels_last", path]
    for size, path in ({"1 photo": given.photo} | folders).items():
        layer = ["--layer", "relu5_3", "--out", "OUT"]
        yield f"features, {size}", ["features", "vgg16", path, *layer], ["save_features", path, "OUT"]
    for size, path in folders.items():
        yield f"evaluate, {size}", ["evaluate", "vgg16", "--data", path], ["evaluate", path]
    flags = ["--weights", "vgg16", "--head", "dense", "--precision", "exact", "--epochs", EPOCHS]
    for size, path in folders.items():
        yield f"train, {size}", ["train", path, *flags, "--out", "OUT"], ["train", path, "OUT", EPOCHS]
    for size, path in list(folders.items())[:1]:
        arms = ["--vary", "learning-rate=0.006,0.003", "--seeds", 1, "--out", "OUT", "--arms", "OUT-arms"]
        yield f"compare, {size}", ["compare", path, *arms, *flags], ["compare", path, "OUT", EPOCHS]
        if given.wants("resume"):
            seconds_and_megabytes(*PLAINNET, "train", path, *flags, "--out", run := given.scratch / "run")
            yield f"resume, {size}, from the start", ["resume", Stopped(run)], ["train", path, "OUT", EPOCHS]
    for size, path in given.folders.items() if given.wants("distance") else ():
        pair = write_pairs(path, given.scratch / f"pairs-{size}")
        layers = Path(find_spec("lpips").origin).parent / "weights" / "v0.1" / "vgg.pth"
        yield f"distance, {size} pairs", ["distance", *pair, "--metric-weights", layers], ["distance", *pair, layers]
    yield "explain", ["explain", "vgg16", given.photo, "--out", "OUT.png"], ["explain", given.photo, "OUT.png"]
    yield "export", ["export", "vgg16", "OUT.onnx"], ["export", "OUT.onnx"]
    yield "summary", ["summary", "vgg16"], ["summary"]


def write_pairs(photos: Path, out: Path) -> list[Path]:
    """Two folders of the same names: small copies of the photos, and those as rough JPEGs."""
    folders = [out / "originals", out / "restored"]
    for folder, quality in zip(folders, (95, 15), strict=True):
        folder.mkdir(parents=True)
        for photo in photos.glob("*/*.jpg"):
            ImageOps.fit(Image.open(photo), (PAIR_SIDE, PAIR_SIDE)).save(folder / photo.name, quality=quality)
    return folders


def measure(command: list[object], is_cold: bool = False) -> tuple[float, float]:
    """Cold is with plainnet's cache empty, as after installing it."""
    with tempfile.TemporaryDirectory() as out, patch.dict(os.environ, {"PLAINNET_CACHE": out} if is_cold else {}):
        return seconds_and_megabytes(*(fill_in(word, out) for word in command))


def fill_in(word: object, out: str) -> object:
    if isinstance(word, Stopped):
        for name in ("settings.json", "splits.json"):
            shutil.copy(word.run / name, out)
        return out
    return f"{out}/{word}" if str(word).startswith("OUT") else word


def main() -> None:
    with inputs(__doc__, sizes=[50, 500]) as given:
        measure(
            [*PLAINNET, "train", next(iter(given.folders.values())), "--head", "dense", "--epochs", 1, "--out", "OUT"]
        )  # to warm up
        print_headings("Command", "Cold, s", "Warm, s", "torchvision, s", "Speed", "Peak MB", "torchvision, MB")
        for name, arguments, (script, *others) in cases(given):
            if not given.wants(name):
                continue
            ours = [*PLAINNET, *arguments]
            theirs = [
                sys.executable,
                Path(__file__).with_name("torchvision_scripts.py"),
                script,
                given.weights,
                *others,
            ]
            cold, _ = measure(ours, is_cold=True)
            turns = [(*measure(ours), *measure(theirs))]
            turns += [(*measure(ours), *measure(theirs)) for _ in range(TURNS - 1) if turns[0][2] < LONGEST_REPEATED]
            warm, peak, other, other_peak = map(statistics.median, zip(*turns, strict=True))
            print_row(name, cold, warm, other, f"{other / warm:.1f}x", f"{peak:,.0f}", f"{other_peak:,.0f}")


if __name__ == "__main__":
    main()

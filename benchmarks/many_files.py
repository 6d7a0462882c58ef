"""Time `plainnet inspect` on many small images, with an empty cache and a full one; and time reading a long table.

python benchmarks/many_files.py FOLDER [--files 100000] [--rows 1000000] [--photos cifar10]

Files that FOLDER already has are reused. The images are noise, or mixtures of two of those in `--photos`.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from whole_process import seconds_and_megabytes

import plainnet
from plainnet.data.sources import locate, read_listing


def write_images(root: Path, count: int, photos: str | None) -> None:
    random = np.random.default_rng(0)
    sources = read_listing(locate(photos)).images if photos else []
    for index in range(count):
        pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
        if sources:
            pixels = sum(plainnet.read_image(sources[row]) // 2 for row in random.integers(len(sources), size=2))
        path = root / f"class{index % 100}" / f"{index}.{'png' if index % 3 else 'jpg'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write_table(root: Path, rows: int) -> None:
    """Its files are empty, since reading a table opens none of them."""
    (root / "images").mkdir(parents=True)
    for row in range(rows):
        (root / "images" / f"{row}.jpg").touch()
    lines = (f"images/{row}.jpg,class{row % 100},P{row // 4}\n" for row in range(rows))
    (root / "labels.csv").write_text("path,label,patient\n" + "".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--photos")
    options = parser.parse_args()
    if options.files:
        if not (data := options.folder / f"{'photos' if options.photos else 'noise'}-{options.files}").exists():
            write_images(data, options.files, options.photos)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["PLAINNET_CACHE"] = scratch
            for turn in ("First time", "Next time"):
                command = sys.executable, "-m", "plainnet", "inspect", data, "--out", Path(scratch, "sheet.html")
                seconds, peak = seconds_and_megabytes(*command)
                print(f"{turn}: {options.files:,} images in {seconds:.1f} s and {peak:,.0f} MB")
    if options.rows:
        if not (data := options.folder / f"table-{options.rows}").exists():
            write_table(data, options.rows)
        started = time.perf_counter()
        rows = len(read_listing(locate(data / "labels.csv")).images)
        print(f"A table of {rows:,} rows in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()

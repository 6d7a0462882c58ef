"""Time listing and checking a folder of many small images, with an empty cache and again with a full one.

python benchmarks/many_files.py [--files 100000]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from plainnet.data.sources import read_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000)
    count = parser.parse_args().files
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLAINNET_CACHE"] = str(Path(scratch, "cache"))
        for index in range(count):
            path = Path(scratch, "data", f"class{index % 100}", f"{index}.{'png' if index % 3 else 'jpg'}")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
        for turn in ("First time", "Next time"):
            started = time.perf_counter()
            images = len(read_dataset(str(Path(scratch, "data"))).images)
            print(f"{turn}: {images:,} images in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()

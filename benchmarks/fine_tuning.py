"""Run `plainnet train` with every default, for several seeds, and time the whole command.

    python benchmarks/fine_tuning.py path/to/flowers [--seeds 3] [train's flags ...]
    python benchmarks/fine_tuning.py textures

`textures` is made here: grey noise in two classes, four to one, whose grain differs slightly.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from whole_process import timed_training


def make_textures(folder: Path) -> Path:
    random = np.random.default_rng(0)
    for split, counts in (("train", (120, 30)), ("test", (100, 100))):
        for name, grain, count in zip(("fine", "coarse"), (2.0, 2.3), counts, strict=True):
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                noise = gaussian_filter(random.normal(size=(200, 200)), grain * random.uniform(0.95, 1.05))
                pixels = random.uniform(100, 150) + random.uniform(20, 35) * noise / noise.std()
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / split / name / f"{index}.png")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    print("| Seed | Images scored | Figures | Seconds |\n| --- | --- | --- | --- |")
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            data = make_textures(Path(scratch, "textures")) if options.data == "textures" else options.data
            result, seconds = timed_training(data, "--seed", seed, "--out", Path(scratch, "run"), *flags)
            shown = (
                f"{name} {result[name]:.1%}" for name in ("top1", "balanced_top1", "mean_ap", "r2") if name in result
            )
            figures = f"{result['images']} | {', '.join(shown)}"
            print(f"| {seed} | {figures} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()

"""A tree shaped like ImageNet's: different JPEG photos of about its size, in folders named by its wnids."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from plainnet.data.known import imagenet_classes


def make_tree(root: Path, files: int, classes: int = 1000) -> Path:
    """One file in 26 is for validation, as in ImageNet. Files that are there already are kept."""
    random, wnids = np.random.default_rng(0), list(imagenet_classes())[:classes]
    enlarged = (np.asarray(Image.fromarray(photo).resize((1200, 800))) for photo in load_sample_images().images)
    # The grain brings the files to ImageNet's mean of about 110 kB.
    scenes = [Image.fromarray((x + random.normal(0, 9, (800, 1200, 1))).clip(0, 255).astype("u1")) for x in enlarged]
    places = random.permutation(2 * 700 * 300)

    def write(index: int) -> None:
        path = root / ("val" if index < files // 26 else "train") / wnids[index % classes] / f"{index}.JPEG"
        if not path.exists():
            scene, left, top = np.unravel_index(places[index], (2, 700, 300))
            width, height = (375, 500) if index % 5 == 0 else (500, 375)
            path.parent.mkdir(parents=True, exist_ok=True)
            scenes[scene].crop((left, top, left + width, top + height)).save(path, "JPEG", quality=95)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(files)))
    return root

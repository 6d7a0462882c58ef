"""A tree shaped like ImageNet's: different JPEG photos of about its size, in folders named by its wnids."""

import io
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from plainnet.data.known import imagenet_classes

_PHOTOS = 997


def make_tree(root: Path, files: int, classes: int = 1000) -> Path:
    """One file in 26 is for validation, as in ImageNet. Files that are there already are kept."""
    random = np.random.default_rng(0)
    wnids = list(imagenet_classes())[:classes]
    enlarged = (np.asarray(Image.fromarray(photo).resize((1200, 800))) for photo in load_sample_images().images)
    # The grain brings the files to ImageNet's mean of about 110 kB.
    scenes = [Image.fromarray((x + random.normal(0, 9, (800, 1200, 1))).clip(0, 255).astype("u1")) for x in enlarged]
    photos = []
    for index in range(min(files, _PHOTOS)):
        left, top = random.integers((700, 300)).tolist()
        width, height = (375, 500) if index % 5 == 0 else (500, 375)
        scenes[index % 2].crop((left, top, left + width, top + height)).save(file := io.BytesIO(), "JPEG", quality=95)
        photos.append(bytearray(file.getvalue()))

    for index in range(files):
        path = root / ("val" if index < files // 26 else "train") / wnids[index % classes] / f"{index}.JPEG"
        if not path.exists():
            # Editing two of its quantisation steps changes a photo's pixels, far sooner than encoding another would.
            variant = index // _PHOTOS
            photo = photos[index % _PHOTOS]
            steps = photo.index(b"\xff\xdb") + 6
            photo[steps : steps + 2] = (1 + variant % 32, 1 + variant // 32)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photo)
    return root

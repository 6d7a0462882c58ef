"""How many changed copies stay with their originals, and how many of a set's own images are joined.

python benchmarks/copies.py DATA [--label COLUMN] [--images 2000] [--seed N]
"""

import argparse
import io
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance

import plainnet
from plainnet.data.reading import Reading
from plainnet.data.sources import locate, read_dataset, read_listing


def resave(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), random.choice(["JPEG", "WEBP"]), quality=random.randint(60, 95))
    return Image.open(file)


def resize(image: Image.Image) -> Image.Image:
    factor = random.uniform(0.5 if image.width > 64 else 0.75, 2)
    return image.resize((round(factor * image.width), round(factor * image.height)))


def crop(image: Image.Image) -> Image.Image:
    across, down = (round(side * random.uniform(0.02, 0.1)) for side in image.size)
    left = random.randint(0, across)
    top = random.randint(0, down)
    return image.crop((left, top, image.width - across + left, image.height - down + top))


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "re-saved": resave,
    "resized": resize,
    "mirrored": lambda image: image.transpose(Image.Transpose(random.randint(0, 1))),
    "turned": lambda image: image.transpose(Image.Transpose(random.randint(2, 4))),
    "cropped": crop,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(random.uniform(1.05, 1.3)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--label")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    random.seed(options.seed)
    sources = read_listing(locate(options.data), Reading(label=options.label)).images
    chosen = random.sample(sources, min(options.images, len(sources)))
    originals = [Image.fromarray(plainnet.read_image(source)) for source in chosen]
    copied = [(row, name) for row in range(min(500, len(originals))) for name in random.sample(list(CHANGES), 2)]
    images = originals + [CHANGES[name](originals[row]) for row, name in copied]
    units = read_dataset((images, ["any"] * len(images))).units

    _, counts = np.unique(units[: len(originals)], return_counts=True)
    print(f"{len(originals):,} images, of which {counts[counts > 1].sum() / len(originals):.2%} are joined to another")
    stays = units[len(originals) :] == units[[row for row, _ in copied]]
    by_change = (f"{name} {stays[[own == name for _, own in copied]].mean():.1%}" for name in CHANGES)
    print(f"{len(copied):,} copies, of which {stays.mean():.1%} stay with their originals: {', '.join(by_change)}")


if __name__ == "__main__":
    main()

"""The inputs that the commands and the public functions are timed on, and the table that they share."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from PIL import Image


class Inputs(NamedTuple):
    photo: Path
    phone_photo: Path
    """Of 12 megapixels."""
    folders: dict[int, Path]
    """Class folders by their number of photos, named by wnids so that the public weights can be scored."""
    weights: Path
    """The public VGG16, as torchvision saves it."""
    scratch: Path
    only: list[str]

    def wants(self, case: str) -> bool:
        return not self.only or case.startswith(tuple(self.only))


@contextmanager
def inputs(description: str, sizes: list[int]) -> Iterator[Inputs]:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="class folders of JPEG photos")
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes, help="how many photos to take")
    parser.add_argument("--only", nargs="+", default=[], help="the beginnings of the cases' names")
    options = parser.parse_args()
    by_class = [sorted(folder.glob("*.jpg")) for folder in sorted(options.folder.iterdir()) if folder.is_dir()]
    wnids = ("n11939491", "n12057211", "n12620546", "n11879895", "n12144580")  # plants
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        photo = by_class[0][0]
        for size in options.sizes:
            for wnid, photos in zip(wnids, by_class, strict=False):
                (folder := scratch / str(size) / wnid).mkdir(parents=True)
                for file in photos[: size // len(wnids)]:
                    shutil.copy(file, folder)
        Image.open(photo).resize((4032, 3024)).save(phone_photo := scratch / "phone.jpg", quality=92)
        save = "import plainnet, sys, torch; torch.save(plainnet.load('vgg16').net.state_dict(), sys.argv[1])"
        subprocess.run([sys.executable, "-c", save, weights := scratch / "vgg16.pth"], check=True)
        yield Inputs(photo, phone_photo, {n: scratch / str(n) for n in options.sizes}, weights, scratch, options.only)


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_headings(*headings: str) -> None:
    print_row(*headings)
    print_row(*["---"] * len(headings))

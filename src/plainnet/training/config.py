"""Every option of a training run. Flags, `train`'s keywords, `compare` and settings.json all derive from this.

An option with the name of a field of `Recipe` or `Augmentation` replaces that field. `--help` reads this file, so it
imports nothing heavy.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from plainnet.data.reading import Reading
from plainnet.errors import PlainnetError
from plainnet.nets.options import Options
from plainnet.options import PRECISIONS, Runtime, option

_MANY = 10**9
_MOST_FOLDS = 20
_FOR_DESCENT = ("recipe", "fine_tune", "train_from", "epochs", "batch_size", "learning_rate")
_AUGMENTATIONS = ("vertical_flip", "turns", "shift", "cutout", "colour_noise", "colour_jitter")
_DRAWING_A_SPLIT = ("validation", "test", "folds", "split_seed")


@dataclass(frozen=True, kw_only=True)
class Config(Reading, Options, Runtime):
    """None leaves the choice to `recipes.py`."""

    arch: str | None = option("NAME", "See `plainnet summary`. By default, chosen for you.")
    weights: str | os.PathLike[str] | None = option("MODEL", "Start from this model, or a shallower one.")
    head_only: bool = option("", "Fit only the last layer, in one pass. The default for photos.", False)
    fine_tune: bool = option("", "Train the last two stages too. Slower, and often better.", False)
    train_from: str | None = option("LAYER", "Fine-tune from this convolution on.")
    recipe: str = option("NAME", "tuned, classic or paper.", "tuned", ("tuned", "classic", "paper"))
    epochs: int | None = option("N", "By default, the recipe's.", within=(1, _MANY))
    batch_size: int | None = option("N", "By default, the recipe's.", within=(2, _MANY))
    learning_rate: float | None = option("RATE", "By default, the recipe's.", within=(1e-30, 1e30))
    layer_schedule: bool | None = option(
        "", "Let some layers join late and the first finish early. By default, from scratch."
    )
    images_per_pass: int | None = option("N", "Run larger batches in parts, to save memory.", within=(1, _MANY))
    seed: int = option("N", "Decides the first weights and the batches.", 0, within=(0, 2**63 - 1))
    split_seed: int | None = option("N", "Decides the split or the folds. By default, --seed.", within=(0, 2**63 - 1))
    folds: int | None = option(
        "K", "Cross-validate, then train on all. By default 5, in one pass.", within=(2, _MOST_FOLDS)
    )
    test: float | None = option("SHARE", "Hold out this share for one test, in place of folds.", within=(0.001, 0.9))
    split: str | os.PathLike[str] | None = option("MODEL", "Hold out the same images as this run or model did.")
    validation: float | None = option("SHARE", "Hold out this share of the training images.", within=(0, 0.5))
    sensitivity: float | None = option(
        "SHARE", "Report the thresholds that reach it. By default, 0.95.", within=(0.001, 1.0)
    )
    train_images: int | None = option("N", "Train on only so many, drawn class by class.")
    balance: bool | None = option("", "Treat classes as equally common. By default, if uneven.")
    fit: str | None = option(
        "NAME", "crop, pad or stretch. By default, by the shapes.", None, ("crop", "pad", "stretch")
    )
    scale: int | Sequence[int] | None = option("S[,S]", "Crop from images with this short side, or one in this range.")
    photos: bool | None = option(
        "", "Ordinary photos: mirror them, change their colours, hide patches. By default, in public sets."
    )
    mirror: bool | None = option("", "Mirror training images. By default, only --photos.")
    symmetric: bool | None = option("", "Tie each filter to a mirrored twin. By default, in mirrored runs that can.")
    vertical_flip: bool = option("", "Augmentation: turn images upside down.", False)
    turns: bool = option("", "Augmentation: right-angle turns and mirrors, for images with no up.", False)
    shift: int | None = option("PIXELS", "Augmentation: move whole images this far.")
    cutout: int | None = option("PIXELS", "Augmentation: hide a square of this side.")
    colour_noise: float | None = option("SIZE", "Augmentation: AlexNet's, which is 0.1.", within=(0, 1.0))
    colour_jitter: float | None = option("SHARE", "Augmentation: brightness, contrast, saturation.", within=(0, 1.0))
    precision: str = option("NAME", "exact (float32) or fast (16 bits).", "fast", PRECISIONS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale is not None and self.fit not in (None, "crop"):
            raise PlainnetError(f"--scale is for crops, so it does not go with --fit {self.fit}. Leave one out.")
        if self.symmetric and self.mirror is False:
            raise PlainnetError("A --symmetric network cannot tell mirror images apart. Leave out --no-mirror.")
        if self.split is not None and (flag := self._first_given(*_DRAWING_A_SPLIT)):
            raise PlainnetError(f"--split already says which images are held out. Leave out {flag}.")
        if self.folds is not None and self.test is not None:
            raise PlainnetError("--folds scores every image, so it needs no --test. Leave one out.")
        if self.in_channels not in (None, 1, 3):
            raise PlainnetError(f"Images are grey or RGB, so in_channels must be 1 or 3, not {self.in_channels}.")
        if self.head_only and (flag := self._first_given(*_FOR_DESCENT, *_AUGMENTATIONS)):
            raise PlainnetError(f"--head-only solves for the head in one pass. Leave out {flag}.")

    def _first_given(self, *names: str) -> str | None:
        return next((f"--{name.replace('_', '-')}" for name in names if name in self.given()), None)

    def asks_for_descent(self) -> bool:
        return bool(self.mirror or self._first_given(*_FOR_DESCENT, *_AUGMENTATIONS))

    def seed_of_the_split(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

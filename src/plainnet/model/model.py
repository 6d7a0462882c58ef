"""A network with its classes and preprocessing: predict with it, and save it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from plainnet.data.images import IMAGE_SUFFIXES, ImageSource
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.tree import walk
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.model.file import write_tensors
from plainnet.model.provenance import Provenance, unpack_digests
from plainnet.nets.builder import Network
from plainnet.nets.options import Options, vary
from plainnet.runtime import computing

_MOST_IMAGES_PER_BATCH, _MOST_PIXELS_PER_BATCH = 250, 32 * 227 * 227


class Guess(TypedDict):
    label: str
    index: int
    probability: float
    wnid: NotRequired[str]


class Prediction(TypedDict):
    path: str | None
    top: list[Guess]


@dataclass(kw_only=True, eq=False)
class Description:
    """All of a model but its weights. A model file holds it as metadata."""

    architecture: str
    options: Options = field(default_factory=Options)
    classes: list[str]
    wnids: list[str] | None = field(default=None, repr=False)
    """The WordNet id of each class, for ImageNet models."""
    preprocessing: Preprocessing
    provenance: Provenance | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        size = vary(self.architecture, self.options).size
        if self.preprocessing.size != size:
            raise PlainnetError(f"{self.architecture} takes {size} pixels, not {self.preprocessing.size}")
        if self.wnids is not None and len(self.wnids) != len(self.classes):
            raise PlainnetError("there must be a wnid for each class")


def training_digests(model: Description | None) -> np.ndarray:
    """Those of its training images that a model remembers."""
    return unpack_digests(model.provenance.training_images if model and model.provenance else "")


def images_per_batch(height: int, width: int) -> int:
    return max(1, min(_MOST_IMAGES_PER_BATCH, _MOST_PIXELS_PER_BATCH // (height * width)))


def checked_logits(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise NotFiniteError("The model's output is NaN or infinite: its weights are damaged or have diverged.")
    return logits.cpu()


@dataclass(kw_only=True, eq=False)
class Model(Description):
    net: Network = field(repr=False)
    """The plain PyTorch module."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, which is all that `load` needs."""
        description = Description(**{part.name: getattr(self, part.name) for part in fields(Description)})
        write_tensors(Path(path).expanduser(), self.net.state_dict(), description)

    def inputs(self, pixels: Tensor) -> Tensor:
        """(images, height, width, 3) in 0..255 as the network takes them, on its device."""
        return self.preprocessing.normalise(pixels.to(next(self.net.parameters()).device))

    @contextmanager
    def inference(self, precision: str, threads: int | None, quick: Network | None = None) -> Iterator[Network]:
        """Yields the accelerated network in evaluation mode, and puts every mode back afterwards."""
        modes = {layer: layer.training for layer in self.net.modules()}
        try:
            with computing(precision, threads), torch.no_grad():
                yield (quick or accelerate(self.net, precision)).eval()
        finally:
            for layer, training in modes.items():
                layer.training = training

    def predict(self, images: ImageSource | Iterable[ImageSource], top: int = 5) -> Prediction | list[Prediction]:
        """The `top` likeliest classes of a path, PIL image or array. A list, batch or folder of them gives a list."""
        given: Any = images
        is_batch = isinstance(given, np.ndarray) and given.ndim == 4
        if is_batch or (isinstance(given, Iterable) and not isinstance(given, str | bytes | np.ndarray | Tensor)):
            return list(self.predictions(given, top))
        predictions = list(self.predictions([given], top))
        is_folder = isinstance(given, str | os.PathLike) and Path(given).expanduser().is_dir()
        return predictions if is_folder else predictions[0]

    def predictions(
        self, images: Iterable[ImageSource], top: int = 5, precision: str = "exact", threads: int | None = None
    ) -> Iterator[Prediction]:
        """As `predict`, but each result comes as soon as its batch is done."""
        if top < 1:
            raise PlainnetError(f"top must be at least 1, not {top}.")
        sources = [source for image in images for source in _expand(image)]
        quick, size = (
            accelerate(self.net, precision),
            images_per_batch(self.preprocessing.size, self.preprocessing.size),
        )
        for start in range(0, len(sources), size):
            batch = sources[start : start + size]
            with self.inference(precision, threads, quick):  # left again before the caller's code runs
                logits = checked_logits(quick(self.inputs(self.preprocessing.pixels(batch))))
            for source, probabilities in zip(batch, logits.softmax(1).numpy(), strict=True):
                best = np.argsort(-probabilities, kind="stable")[:top].tolist()
                path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
                yield Prediction(path=path, top=[self._guess(index, float(probabilities[index])) for index in best])

    def _guess(self, index: int, probability: float) -> Guess:
        guess = Guess(label=self.classes[index], index=index, probability=probability)
        if self.wnids is not None:
            guess["wnid"] = self.wnids[index]
        return guess


def _expand(image: ImageSource) -> Sequence[ImageSource]:
    """A folder stands for the images in it."""
    if not isinstance(image, str | os.PathLike):
        return [image]
    path = Path(image).expanduser()
    if not image or not path.exists():
        raise PlainnetError(f"There is no image or folder at '{image}'. Check the path.")
    if not path.is_dir():
        return [image if path == Path(image) else path]
    files = [file for file in walk(path) if file.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise PlainnetError(f"The folder {image} holds no images.")
    return files

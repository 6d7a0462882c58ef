"""A trained model: predict with it, save it, load it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from plainnet.data.images import IMAGE_SUFFIXES, ImageSource
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.tree import walk
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.model.file import MODEL_FILE, check_tensors, read_tensors, write_tensors
from plainnet.model.provenance import Provenance
from plainnet.nets.architectures import find_architecture
from plainnet.nets.builder import Network, build
from plainnet.runtime import choose_device, computing
from plainnet.terminal import say

_BATCH_SIZE = 250


class Guess(TypedDict):
    label: str
    index: int
    probability: float


class Prediction(TypedDict):
    path: str | None
    top: list[Guess]


@dataclass(frozen=True, kw_only=True)
class _Description:
    """The metadata of a model file."""

    architecture: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    provenance: Provenance | None = None

    def __post_init__(self) -> None:
        size = find_architecture(self.architecture).input_size
        if self.preprocessing.size != size:
            raise PlainnetError(f"{self.architecture} takes {size} pixels, not {self.preprocessing.size}")


@dataclass(kw_only=True, eq=False)
class Model:
    net: Network = field(repr=False)
    """The plain PyTorch module."""
    architecture: str
    classes: list[str]
    preprocessing: Preprocessing
    provenance: Provenance | None = field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, which is all that `load` needs."""
        description = _Description(
            architecture=self.architecture,
            classes=tuple(self.classes),
            preprocessing=self.preprocessing,
            provenance=self.provenance,
        )
        write_tensors(Path(path).expanduser(), self.net.state_dict(), description)

    def logits(
        self, images: Sequence[ImageSource], precision: str = "exact", threads: int | None = None
    ) -> Iterator[Tensor]:
        """(images, classes) on the CPU, a batch at a time."""
        quick, device = accelerate(self.net, precision), next(self.net.parameters()).device
        for start in range(0, len(images), _BATCH_SIZE):
            pixels = self.preprocessing.pixels(images[start : start + _BATCH_SIZE]).to(device)
            modes = {layer: layer.training for layer in self.net.modules()}
            try:
                with computing(precision, threads), torch.no_grad():
                    logits = quick.eval()(self.preprocessing.normalise(pixels)).cpu()
            finally:
                for layer, training in modes.items():
                    layer.training = training
            if not logits.isfinite().all():
                raise NotFiniteError("The model's output is NaN or infinite: its weights are damaged or have diverged.")
            yield logits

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
        rows = (row for logits in self.logits(sources, precision, threads) for row in logits.softmax(1).numpy())
        for source, probabilities in zip(sources, rows, strict=True):
            best = np.argsort(-probabilities, kind="stable")[:top].tolist()
            yield Prediction(
                path=os.fspath(source) if isinstance(source, str | os.PathLike) else None,
                top=[Guess(label=self.classes[i], index=i, probability=float(probabilities[i])) for i in best],
            )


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


def load(source: str | os.PathLike[str], device: str = "cpu") -> Model:
    """The model in a run folder or a model file, in evaluation mode."""
    target, path = choose_device(device), Path(source).expanduser()
    if path.is_dir():
        path /= MODEL_FILE
        if not path.exists():
            raise PlainnetError(f"{source} has no {MODEL_FILE}. Give a run folder that has finished an epoch.")
    elif not path.exists():
        raise PlainnetError(f"There is no model at '{source}'. Give a run folder or a model file.")
    tensors, description = read_tensors(path, _Description)
    with torch.device("meta"):
        net = build(description.architecture, len(description.classes))
    expected = net.state_dict()
    check_tensors(tensors, expected, path, description.architecture)
    net.load_state_dict(
        {name: tensor.to(target, expected[name].dtype) for name, tensor in tensors.items()}, assign=True
    )
    if (trained := description.provenance) and trained.epochs_done < trained.epochs_planned:
        say(f"{source} is unfinished: it has had {trained.epochs_done} of its {trained.epochs_planned} epochs.")
    return Model(
        net=net.eval(),
        architecture=description.architecture,
        classes=list(description.classes),
        preprocessing=description.preprocessing,
        provenance=description.provenance,
    )

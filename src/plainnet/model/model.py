"""A network with its classes and preprocessing: predict with it, and save it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from plainnet.arguments import type_checked
from plainnet.data.images import ImageSource
from plainnet.data.preprocessing import Preprocessing
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError, PlainnetError, check_choice
from plainnet.files import user_path
from plainnet.model.file import write_tensors
from plainnet.model.provenance import Provenance, unpack_digests
from plainnet.model.stream import Named, expand, is_collection, map_batches
from plainnet.nets.builder import Module, Network
from plainnet.nets.options import Options, vary
from plainnet.nets.summary import summarise
from plainnet.nets.taps import Taps
from plainnet.outputs import check_replaceable
from plainnet.parallel import shared
from plainnet.runtime import choose_threads, computing, send
from plainnet.terminal import abridged

Images = ImageSource | Iterable[ImageSource]
_POOLS: dict[str, Any] = {"mean": torch.mean, "max": torch.amax}
_WORK_OF_LOADING = 1e11  # multiply-adds: six images of VGG16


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


def checked_logits(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise NotFiniteError("The model's output is NaN or infinite: its weights are damaged or have diverged.")
    return logits.cpu()


@contextmanager
def _evaluation_mode(net: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in net.modules()}
    net.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@dataclass(kw_only=True, eq=False)
class Model(Description):
    net: Network = field(repr=False)
    """The plain PyTorch module."""
    single_use: bool = field(default=False, repr=False)
    """Whether the process ends after one job, as a command does."""

    @type_checked()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, which is all that `load` needs. It replaces only another model file."""
        check_replaceable(user_path(path), ".safetensors")
        self.write(user_path(path))

    def write(self, path: Path) -> None:
        description = Description(**{part.name: getattr(self, part.name) for part in fields(Description)})
        write_tensors(path, self.net.state_dict(), description)

    def inputs(self, pixels: Tensor | np.ndarray) -> Tensor:
        """(images, height, width, 3) in 0..255 as the network takes them, on its device."""
        if not isinstance(pixels, Tensor | np.ndarray) or pixels.ndim != 4 or pixels.shape[3] != 3:
            found = tuple(pixels.shape) if hasattr(pixels, "shape") else f"a {type(pixels).__name__}"
            raise PlainnetError(f"pixels must be a tensor or an array of (images, height, width, 3), not {found}.")
        return self.preprocessing.normalise(send(pixels, next(self.net.parameters()).device))

    def indices(self, names: Sequence[str], owner: str) -> list[int]:
        """Classes are matched by name or wnid, never by position: other lists may be in another order or lack some."""
        spellings = ([name.replace(" ", "_") for name in self.classes], self.wnids or (), self.classes)
        index = {name: label for spelling in spellings for label, name in enumerate(spelling)}
        if (unknown := next((name for name in names if name not in index), None)) is not None:
            known = abridged(self.classes) + (f" (or by wnid, such as {self.wnids[0]})" if self.wnids else "")
            raise PlainnetError(
                f"{owner} has the class {unknown!r}, which the model does not. Its classes are: {known}."
            )
        return [index[name] for name in names]

    @contextmanager
    def inference(self, precision: str, threads: int | None) -> Iterator[None]:
        """Evaluation mode without gradients. Every layer's mode is put back afterwards."""
        with computing(precision, threads), torch.no_grad(), shared(_evaluation_mode, self.net):
            yield

    def accelerated(self, module: Module, precision: str, images: int) -> Module:
        """`module`, a part of the network, for so many images. PyTorch finishes a few before the kernels load."""
        is_brief = self.single_use and images * summarise(self.net.architecture, 1).multiply_adds < _WORK_OF_LOADING
        return module if is_brief and next(self.net.parameters()).is_cpu else accelerate(module, precision)

    @type_checked("images")
    def predict(self, images: Images, top: int = 5) -> Prediction | list[Prediction]:
        """The `top` likeliest classes of a path, PIL image or array. A list, batch or folder of them gives a list."""
        predictions = list(self.predictions(images, top))
        is_folder = isinstance(images, str | os.PathLike) and user_path(images).is_dir()
        return predictions if is_folder or is_collection(images) else predictions[0]

    @type_checked("images")
    def predictions(
        self, images: Images, top: int = 5, precision: str = "exact", threads: int | None = None
    ) -> Iterator[Prediction]:
        """As `predict`, but each result comes as soon as its batch is done."""
        if top < 1:
            raise PlainnetError(f"top must be at least 1, not {top}.")
        for batch, logits in self._run(self.net, checked_logits, expand(images), precision, threads):
            for image, probabilities in zip(batch, logits.softmax(1).numpy(), strict=True):
                best = np.argsort(-probabilities, kind="stable")[:top].tolist()
                yield Prediction(
                    path=image.path, top=[self._guess(index, float(probabilities[index])) for index in best]
                )

    @type_checked("images")
    def features(
        self,
        images: Images,
        layers: str | Sequence[str],
        pool: str | None = None,
        precision: str = "exact",
        threads: int | None = None,
    ) -> dict[str, np.ndarray]:
        """The output of each named layer, from one pass: float32 (images, channels, height, width) or (images, units).

        `pool` is "mean" or "max" over each map. Rows match the images one for one, so no file is ever skipped.
        """
        strict = [Named(image.source, in_folder=False) for image in expand(images)]
        if not strict:
            raise PlainnetError("Give at least one image.")
        arrays: dict[str, np.ndarray] = {}
        done = 0
        for batch, features in self.feature_batches(strict, layers, pool, precision, threads):
            for layer, values in features.items():
                if layer not in arrays:
                    arrays[layer] = np.empty((len(strict), *values.shape[1:]), np.float32)
                arrays[layer][done : done + len(batch)] = values
            done += len(batch)
        return arrays

    def feature_batches(
        self,
        images: Sequence[Named],
        layers: str | Sequence[str],
        pool: str | None,
        precision: str,
        threads: int | None,
    ) -> Iterator[tuple[list[Named], dict[str, np.ndarray]]]:
        if pool is not None:
            check_choice("pool", pool, _POOLS)
        names = [layers] if isinstance(layers, str) else list(layers)

        def arrays(outputs: dict[str, Tensor]) -> dict[str, np.ndarray]:
            pooled = {n: _POOLS[pool](x, (2, 3)) if pool and x.ndim == 4 else x for n, x in outputs.items()}
            return {name: pooled[name].cpu().contiguous().numpy() for name in names}

        return self._run(Taps(self.net, names), arrays, images, precision, threads)

    def _run(
        self,
        module: nn.Module,
        finish: Callable[[Any], Any],
        images: Sequence[Named],
        precision: str,
        threads: int | None,
    ) -> Iterator[tuple[list[Named], Any]]:
        quick, count = self.accelerated(module, precision, len(images)), choose_threads(threads)

        def work(pixels: Tensor) -> Any:
            with self.inference(precision, count):  # left again before the caller's code runs
                return finish(quick(self.inputs(pixels)))

        return map_batches(work, images, self.preprocessing, count)

    def _guess(self, index: int, probability: float) -> Guess:
        guess = Guess(label=self.classes[index], index=index, probability=probability)
        if self.wnids is not None:
            guess["wnid"] = self.wnids[index]
        return guess

"""A network with its task, classes and preprocessing: predict with it, and save it."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plainnet.arguments import type_checked
from plainnet.data.dataset import Dataset, Listing
from plainnet.data.images import ImageSource
from plainnet.data.known import imagenet_classes
from plainnet.data.names import identity
from plainnet.data.preprocessing import Preprocessing, from_rgb
from plainnet.data.reading import Reading
from plainnet.data.sources import DataSource, read_listing
from plainnet.engine import accelerate
from plainnet.errors import NotFiniteError, PlainnetError, check_choice
from plainnet.files import user_path
from plainnet.model.description import (
    Description,
    Provenance,
    Unknown,
    check_names,
    evaluation_mode,
    has_own_code,
    plain_copy,
    quick_digest,
)
from plainnet.model.file import write_tensors
from plainnet.model.infer import Named, expand, infer_named, is_collection
from plainnet.model.out_of_fold import OutOfFold
from plainnet.nets.layers import Layer, check_layers, unroll, with_pooled_head
from plainnet.nets.network import Network
from plainnet.nets.options import Options, vary
from plainnet.nets.summary import summarise
from plainnet.nets.taps import Taps
from plainnet.options import Runtime
from plainnet.outputs import check_replaceable
from plainnet.parallel import shared
from plainnet.runtime import computing, send
from plainnet.tasks import TASKS, Task
from plainnet.terminal import abridged

Images = ImageSource | Iterable[ImageSource]
Prediction = dict[str, Any]
_POOLS: dict[str, Any] = {"mean": torch.mean, "max": torch.amax}
_WORK_OF_LOADING = 1e11  # multiply-adds: six images of VGG16


def _one_for_one(images: Images) -> list[Named]:
    """So that none is skipped."""
    if not (strict := [Named(image.source, in_folder=False) for image in expand(images)]):
        raise PlainnetError("Give at least one image.")
    return strict


@dataclass(kw_only=True, eq=False)
class Model:
    net: Network = field(repr=False)
    """The plain PyTorch module. Edits to it are used and saved."""
    task: Task = field(default=TASKS["classes"], repr=False)
    classes: list[str]
    """The name of each output."""
    wnids: list[str] | None = field(default=None, repr=False)
    """The WordNet id of each class, for ImageNet models."""
    preprocessing: Preprocessing
    provenance: Provenance | None = field(default=None, repr=False)
    unknown: Unknown | None = field(default=None, repr=False)
    single_use: bool = field(default=False, repr=False)
    """Whether the process ends after one job, as a command does."""

    @property
    def architecture(self) -> str:
        return self.net.architecture

    @property
    def options(self) -> Options:
        return self.net.options

    def is_edited(self) -> bool:
        """Whether its layers are other than its architecture and options give."""
        return self.net.describe() != unroll(vary(self.architecture, self.options), len(self.classes))

    def layers_with(self, architecture: str, changes: Options, classes: int) -> list[Layer]:
        """Its layers, as another architecture, other options or another number of classes would have them."""
        options = self.options.changed_by(changes)
        table = vary(architecture, options)
        if not self.is_edited():
            return unroll(table, classes)
        allowed = self.options.changed_by(Options(size=options.size, head=options.head))
        if architecture != self.architecture or options != allowed:
            raise PlainnetError(
                "The network has been edited by hand, so of its options only --size and --head can change."
            )
        if table.head == "pooled":
            return with_pooled_head(self.net.describe(), classes, table.size)
        *layers, head = self.net.describe()
        layers.append(replace(head, arguments=head.arguments | {"out_features": classes}))
        check_layers(layers, table.size)
        return layers

    def read_listing(self, located: DataSource, given: Reading) -> tuple[Listing, Reading]:
        """As its run read data, unless the user says otherwise or this data cannot be read so."""
        given = replace(given, channels=given.channels or self.preprocessing.channels)
        remembered = self.provenance.reading.given() if self.provenance else {}
        if given.label is not None or given.label_pattern is not None:
            remembered = {name: value for name, value in remembered.items() if not name.startswith("label")}
        if (reading := Reading(**remembered | given.given())) != given:
            with suppress(PlainnetError):
                return read_listing(located, reading), reading
        return read_listing(located, given), given

    def trained_on(self) -> np.ndarray:
        """The digests of the training images that it remembers."""
        return self.provenance.trained_on() if self.provenance else np.zeros(0, np.uint64)

    def _as_trained(self) -> Provenance | None:
        """Unless its weights or layers have changed since."""
        provenance = self.provenance
        if provenance is None or not provenance.network or has_own_code(self.net):
            return None
        return provenance if quick_digest(self.net) == provenance.network else None

    def out_of_fold(self) -> OutOfFold | None:
        return provenance.out_of_fold if (provenance := self._as_trained()) else None

    def left_open(self) -> Unknown | None:
        """What its checkpoint did not say, unless the user has named its classes since."""
        return self.unknown if self.classes == list(map(str, range(len(self.classes)))) else None

    def targets(self, dataset: Dataset, rows: np.ndarray) -> Tensor:
        self._check_outputs_mean_something()
        if self.left_open() and self.classes != sorted(self.classes):
            raise PlainnetError(
                "The checkpoint does not say whether its outputs run 0, 1, 2 or, as ImageFolder sorts them, 0, 1, 10. "
                "Give their order with --classes: a list, or the folder that it was trained on."
            )
        return self.task.encode(dataset, rows, self.indices, len(self.classes))

    @type_checked()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, which is all that `load` needs. It replaces only another model file."""
        check_replaceable(user_path(path), ".safetensors")
        self.write(user_path(path))

    def write(self, path: Path) -> None:
        net, description = self.described()
        write_tensors(path, net.state_dict(), description)

    def described(self) -> tuple[Network, Description]:
        """The network as a file would hold it, or an error that names the edit which no file can hold."""
        if not isinstance(self.net, Network):
            raise PlainnetError(f"model.net must come from plainnet.build or plainnet.load, not be a {type(self.net)}.")
        description = Description(
            architecture=self.architecture,
            options=self.options,
            layers=self.net.describe(),
            task=self.task.name,
            classes=list(map(str, self.classes)),
            wnids=self.wnids,
            preprocessing=self.preprocessing,
            provenance=self.provenance,
            unknown=self.left_open(),
        )
        with torch.no_grad(), shared(evaluation_mode, self.net):
            return plain_copy(self.net, description), description

    @type_checked("pixels")
    def inputs(self, pixels: Tensor | np.ndarray, in_place: bool = False) -> Tensor:
        """(images, height, width, 3) in 0..255 as the network takes them, on its device."""
        if not isinstance(pixels, Tensor | np.ndarray) or pixels.ndim != 4 or pixels.shape[3] != 3:
            found = tuple(pixels.shape) if hasattr(pixels, "shape") else f"a {type(pixels).__name__}"
            raise PlainnetError(f"pixels must be a tensor or an array of (images, height, width, 3), not {found}.")
        images = self.preprocessing.normalise(send(pixels, next(self.net.parameters()).device), in_place)
        return from_rgb(images, self.net)

    def checked(self, logits: Tensor) -> Tensor:
        """On the CPU."""
        self._check_outputs_mean_something()
        check_names(logits.shape[1], self.classes, self.wnids)
        return self.finite(logits).cpu()

    def _check_outputs_mean_something(self) -> None:
        if self.left_open() == "head":
            raise PlainnetError(
                "This checkpoint has only features. Use `features`, or give it a head with `train --weights`."
            )
        if self.left_open() == "output":
            raise PlainnetError(
                "The checkpoint has one output. If that is a sigmoid's logit, name its two classes, as in "
                "--classes no,yes. If it is a measurement, name that, as in --classes age."
            )

    def finite(self, outputs: Tensor) -> Tensor:
        if not outputs.isfinite().all():
            raise NotFiniteError("The model's output is NaN or infinite: its weights are damaged or have diverged.")
        return outputs

    def indices(self, names: Sequence[str], owner: str = "The data") -> list[int]:
        """Classes are matched by name or wnid, never by position: other lists may be in another order or lack some."""
        spellings = ([name.replace(" ", "_") for name in self.classes], self.wnids or (), self.classes)
        index = {identity(name): label for spelling in spellings for label, name in enumerate(spelling)}
        index |= {name: label for label, name in enumerate(self.classes)}
        if self.wnids == list(imagenet_classes()) and "1000" not in names:  # its order is fixed, and counts from 0
            index |= {name: int(name) for name in names if re.fullmatch(r"[0-9]{1,3}|0[0-9]{3}", name)}
        starts = {name: found[0] for name in names if self.wnids and (found := re.match(r"n\d{8}", name))}
        index |= {
            name: index[key]
            for name in names
            if name not in index and (key := starts.get(name, identity(name))) in index
        }
        if (unknown := next((name for name in names if name not in index), None)) is not None:
            known = abridged(self.classes) + (f" (or by wnid, such as {self.wnids[0]})" if self.wnids else "")
            raise PlainnetError(f"{owner} has the class {unknown!r}, but the model's classes are: {known}.")
        return [index[name] for name in names]

    @contextmanager
    def inference(self, runtime: Runtime) -> Iterator[None]:
        """Evaluation mode without gradients. Every layer's mode is put back afterwards."""
        with computing(runtime), torch.no_grad(), shared(evaluation_mode, self.net):
            yield

    def accelerated[Module: nn.Module](self, module: Module, runtime: Runtime, images: int) -> Module:
        """`module`, a part of the network, for so many images. PyTorch finishes a few before the kernels load."""
        is_brief = self.single_use and next(self.net.parameters()).is_cpu
        if (
            is_brief
            and images * summarise(self.net.describe(), self.preprocessing.size).multiply_adds < _WORK_OF_LOADING
        ):
            return module
        return accelerate(module, runtime.precision)

    @type_checked("images")
    def predict(self, images: Images, top: int = 5) -> Prediction | list[Prediction]:
        """The `top` likeliest classes, the tags or the values of an image. Several, or any DATA, give a list."""
        predictions = list(self.predictions(images, top))
        return predictions if is_collection(images) else predictions[0]

    @type_checked("images")
    def predictions(
        self,
        images: Images,
        top: int = 5,
        precision: str = "exact",
        threads: int | None = None,
        probabilities: bool = False,
    ) -> Iterator[Prediction]:
        """As `predict`, but each result comes as soon as its batch is done, with all `probabilities` if asked."""
        if top < 1:
            raise PlainnetError(f"top must be at least 1, not {top}.")
        if probabilities:
            self._check_has_probabilities()
        for batch, outputs, flags in self._outputs(expand(images), Runtime(precision=precision, threads=threads)):
            for row, image in enumerate(batch):
                prediction = {"path": image.path} | self.task.predict(outputs[row], self.classes, self.wnids, top)
                prediction |= {} if flags is None else {"unfamiliar": bool(flags[row])}
                yield prediction | ({"probabilities": outputs[row].tolist()} if probabilities else {})

    @type_checked("images")
    def probabilities(self, images: Images, precision: str = "exact", threads: int | None = None) -> np.ndarray:
        """float32 (images, classes), in the order of `classes`. Rows match the images one for one."""
        self._check_has_probabilities()
        batches = self._outputs(_one_for_one(images), Runtime(precision=precision, threads=threads))
        return np.concatenate([outputs for _, outputs, _ in batches])

    def _check_has_probabilities(self) -> None:
        if self.task.output != "probability":
            raise PlainnetError(f"A {self.task.name} gives values, not probabilities. `predict` has those.")

    def _outputs(
        self, images: list[Named], runtime: Runtime
    ) -> Iterator[tuple[list[Named], np.ndarray, Tensor | None]]:
        """Batches of images, their activated outputs, and whether each is unfamiliar, if the model can tell."""
        familiarity = provenance.familiarity if (provenance := self._as_trained()) else None
        last = list(self.net.layers(nn.Module))[-2:] if familiarity else []
        net = self.accelerated(Taps(self.net, last) if familiarity else self.net, runtime, len(images))

        def forward(inputs: Tensor) -> tuple[Tensor, Tensor | None]:
            if familiarity is None:
                return self.checked(net(inputs)), None
            features, logits = net(inputs).values()
            return self.checked(logits), familiarity.is_unfamiliar(features.flatten(1))

        for batch, (logits, flags) in infer_named(self, forward, images, runtime):
            yield batch, self.task.activate(logits).numpy(), flags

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
        strict = _one_for_one(images)
        names = [layers] if isinstance(layers, str) else layers
        arrays: dict[str, np.ndarray] = {}
        done = 0
        for batch, features in self.feature_batches(strict, names, pool, Runtime(precision=precision, threads=threads)):
            for layer, values in features.items():
                if layer not in arrays:
                    arrays[layer] = np.empty((len(strict), *values.shape[1:]), np.float32)
                arrays[layer][done : done + len(batch)] = values
            done += len(batch)
        return arrays

    def feature_batches(
        self, images: Sequence[Named], layers: Sequence[str], pool: str | None, runtime: Runtime
    ) -> Iterator[tuple[list[Named], dict[str, np.ndarray]]]:
        if pool is not None:
            check_choice("pool", pool, _POOLS)
        taps = self.accelerated(Taps(self.net, layers), runtime, len(images))

        def forward(inputs: Tensor) -> dict[str, np.ndarray]:
            pooled = {name: _POOLS[pool](x, (2, 3)) if pool and x.ndim == 4 else x for name, x in taps(inputs).items()}
            return {name: pooled[name].cpu().contiguous().numpy() for name in layers}

        return infer_named(self, forward, images, runtime)

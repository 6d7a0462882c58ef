"""Shuffled and augmented batches. Each depends on the seed, the epoch and the step, and on nothing else."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet import processes
from plainnet.data.augmentation import Augmentation, add_colours, colour_offsets, cut_out, jitter, mirror, shift
from plainnet.data.crops import Windows, crops, find_window, resampled, stack
from plainnet.data.preprocessing import Preprocessing, centre, colour_moments
from plainnet.data.store import Stored
from plainnet.engine.cpu.memory import Workspace
from plainnet.parallel import in_parallel, one_ahead
from plainnet.runtime import send

_MOST_RESIDENT_BYTES = 1 << 30


class Batch(NamedTuple):
    """This process's share of a batch."""

    pixels: Tensor
    """float32 (images, size, size, 3) in 0..255, on the device. They are the caller's to overwrite."""
    rows: Tensor
    whole: int
    """How many images all the processes have."""


class _Draws(NamedTuple):
    """For each image of a batch. All but the first three are uniform in 0..1."""

    rows: np.ndarray
    mirrored: np.ndarray
    alphas: np.ndarray
    places: np.ndarray
    scales: np.ndarray
    colours: np.ndarray
    cuts: np.ndarray


@dataclass(frozen=True)
class Batches:
    pixels: Sequence[np.ndarray]
    """uint8 RGB images at the augmentation's stored scale."""
    preprocessing: Preprocessing
    augmentation: Augmentation
    batch_size: int
    seed: int
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def __len__(self) -> int:
        return count_batches(len(self.pixels), self.batch_size)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        """Every image once. An accelerator's next batch is read while it works on this one."""
        count, random = len(self.pixels), np.random.default_rng([self.seed, 1, epoch])
        batches = np.array_split(random.permutation(count), len(self))
        if self.augmentation.mirror == "alternate":
            mirrored = (np.random.default_rng([self.seed, 2]).integers(2, size=count) + epoch) % 2 == 1
        else:
            mirrored = (random.integers(2, size=count) == 1) & (self.augmentation.mirror == "random")
        steps, threads, resident = range(first_step, len(self)), torch.get_num_threads(), self._resident

        def read(step: int) -> tuple[_Draws, Windows | None]:
            if isinstance(self.pixels, Stored) and step + 1 < len(batches):
                self.pixels.expect(batches[step + 1][processes.share(len(batches[step + 1]))])
            draws = _draw(batches[step], mirrored, np.random.default_rng([self.seed, 3, epoch, step]))
            return draws, self._read(draws, threads) if resident is None else None

        each: Any = one_ahead if self.device.type != "cpu" and resident is None else map
        for step, (draws, windows) in zip(steps, each(read, steps), strict=True):
            if resident is not None:
                pixels = resident[send(draws.rows, self.device)]
            elif windows is not None:
                pixels = crops(windows, self.preprocessing.size, self.device)
            yield Batch(self._augment(pixels, draws), torch.from_numpy(draws.rows), len(batches[step]))

    @cached_property
    def _workspace(self) -> Workspace:
        """The page faults of a fresh batch would cost more than all the work on it."""
        return Workspace()

    @cached_property
    def _scales(self) -> tuple[int, int] | None:
        return self.augmentation.scales(self.preprocessing)

    @cached_property
    def _resident(self) -> Tensor | None:
        """A small set of whole images stays on an accelerator."""
        is_small = len(self.pixels) * 3 * self.preprocessing.size**2 <= _MOST_RESIDENT_BYTES
        if self.device.type == "cpu" or self._scales or not is_small:
            return None
        return send(np.stack(list(self.pixels)), self.device)

    @cached_property
    def _colour_covariance(self) -> np.ndarray:
        return colour_moments(self.pixels)[1]

    def _read(self, draws: _Draws, threads: int) -> Windows:
        size = self.preprocessing.size

        def window(index: int) -> np.ndarray:
            image = self.pixels[draws.rows[index]]
            if self._scales is None:
                return image
            if self.augmentation.crop_from == "central square":
                image = centre(image, min(image.shape[:2]))
            found = find_window(image, size, int(_between(*self._scales, draws.scales[index])), draws.places[index])
            return resampled(found, size) if self.device.type == "cpu" else found

        return stack(list(in_parallel(window, range(len(draws.rows)), threads)), self.device)

    def _augment(self, pixels: Tensor, draws: _Draws) -> Tensor:
        changes, size = self.augmentation, self.preprocessing.size
        if self._scales is None:
            pixels = shift(
                pixels, _between(-changes.shift, changes.shift, draws.places), draws.mirrored, changes.border
            )
        else:
            pixels = mirror(pixels, draws.mirrored)
        pixels = self._workspace.empty(*pixels.shape).copy_(pixels) if pixels.is_cpu else pixels.float()
        if changes.colour_noise:
            pixels = add_colours(
                pixels, 255 * colour_offsets(self._colour_covariance, changes.colour_noise * draws.alphas)
            )
        if changes.colour_jitter:
            pixels = jitter(pixels, changes.colour_jitter * (2 * draws.colours - 1), self.preprocessing)
        if changes.cutout:
            corners = _between(0, size - changes.cutout, draws.cuts)
            pixels = cut_out(pixels, corners, changes.cutout, self.preprocessing.mean)
        return pixels


def count_batches(images: int, batch_size: int) -> int:
    """Batches are made as equal as they can be, so none is left with a single image."""
    return max(1, min(math.ceil(images / batch_size), images // 2))


def _draw(rows: np.ndarray, mirrored: np.ndarray, random: np.random.Generator) -> _Draws:
    """Drawn for the whole batch, so that an image is changed alike whichever process has it."""
    count, own = len(rows), processes.share(len(rows))
    uniform = (random.random(shape) for shape in ((count, 2), count, (count, 3), (count, 2)))
    return _Draws(*(values[own] for values in (rows, mirrored[rows], random.normal(size=(count, 3)), *uniform)))


def _between(low: int, high: int, uniform: np.ndarray) -> np.ndarray:
    """Whole numbers, both ends included."""
    return low + (uniform * (high - low + 1)).astype(int)

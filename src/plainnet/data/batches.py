"""Shuffled and augmented batches. Each depends on the seed, the epoch and the step, and on nothing else."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet import processes
from plainnet.data.augmentation import (
    Augmentation,
    add_colours,
    colour_offsets,
    cut_out,
    jitter,
    mirror,
    reorient,
    shift,
)
from plainnet.data.crops import Windows, blank_windows, crops, find_window, resampled
from plainnet.data.preprocessing import Preprocessing, centre, colour_moments
from plainnet.data.store import Stored
from plainnet.engine.cpu.memory import Workspace
from plainnet.parallel import in_parallel, one_ahead
from plainnet.runtime import send

_MOST_RESIDENT_BYTES = 1 << 30
_MOST_READERS = 4  # more only queue for the interpreter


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
    ways: np.ndarray


class _Read(NamedTuple):
    draws: _Draws
    source: Windows | Tensor
    """The batch's windows, or the whole set on its device."""
    whole: int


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
        """Every image once. An accelerator's next batch is made while it works on this one."""
        count = len(self.pixels)
        random = np.random.default_rng([self.seed, 1, epoch])
        batches = np.array_split(random.permutation(count), len(self))
        if self.augmentation.mirror == "alternate":
            mirrored = (np.random.default_rng([self.seed, 2]).integers(2, size=count) + epoch) % 2 == 1
        else:
            mirrored = (random.integers(2, size=count) == 1) & (self.augmentation.mirror == "random")
        steps = range(first_step, len(self))
        threads = torch.get_num_threads()
        resident = self._resident

        def read(step: int) -> _Read:
            if isinstance(self.pixels, Stored) and self.device.type == "cpu" and step + 1 < len(batches):
                self.pixels.expect(batches[step + 1][processes.shard(len(batches[step + 1]))])
            draws = _draw(batches[step], mirrored, np.random.default_rng([self.seed, 3, epoch, step]))
            return _Read(draws, self._read(draws, threads) if resident is None else resident, len(batches[step]))

        return map(self._finish, map(read, steps) if self.device.type == "cpu" else one_ahead(read, steps))

    def _finish(self, read: _Read) -> Batch:
        draws, source, whole = read
        if isinstance(source, Windows):
            pixels = crops(source, self.preprocessing.size, self.device)
        else:
            pixels = source[send(draws.rows, self.device)]
        return Batch(self._augment(pixels, draws), torch.from_numpy(draws.rows), whole)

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
        rows = draws.rows.tolist()
        is_cpu = self.device.type == "cpu"
        scales = _between(*self._scales or (size, size), draws.scales).tolist()
        places = draws.places.tolist()
        largest = round(size * self.augmentation.stored_scale(self.preprocessing) / min(scales, default=size))
        windows = blank_windows(len(rows), size if is_cpu else largest, self.device)

        def fill(indices: Iterable[int]) -> None:
            for index in indices:
                image = self.pixels[rows[index]]
                if self._scales is not None:
                    if self.augmentation.crop_from == "central square":
                        image = centre(image, min(image.shape[:2]))
                    image = find_window(image, size, scales[index], places[index])
                windows.put(index, resampled(image, size) if is_cpu else image)

        if is_cpu:
            list(in_parallel(fill, [[index] for index in range(len(rows))], threads))
        else:  # the host has nothing else to do
            readers = min(threads, _MOST_READERS)
            list(self._readers.map(fill, [range(first, len(rows), readers) for first in range(readers)]))
        return windows

    @cached_property
    def _readers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_MOST_READERS)

    def _augment(self, pixels: Tensor, draws: _Draws) -> Tensor:
        changes = self.augmentation
        size = self.preprocessing.size
        if self._scales is None:
            pixels = shift(
                pixels, _between(-changes.shift, changes.shift, draws.places), draws.mirrored, changes.border
            )
        else:
            pixels = mirror(pixels, draws.mirrored)
        if changes.vertical_flip or changes.turns:
            flips, turns = draws.ways.T
            pixels = reorient(pixels, _between(0, changes.vertical_flip, flips), _between(0, 3 * changes.turns, turns))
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
    count = len(rows)
    own = processes.shard(len(rows))
    uniform = (random.random(shape) for shape in ((count, 2), count, (count, 3), (count, 2), (count, 2)))
    return _Draws(*(values[own] for values in (rows, mirrored[rows], random.normal(size=(count, 3)), *uniform)))


def _between(low: int, high: int, uniform: np.ndarray) -> np.ndarray:
    """Whole numbers, both ends included."""
    return low + (uniform * (high - low + 1)).astype(int)

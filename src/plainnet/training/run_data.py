"""A run's training and validation images, decoded once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plainnet.data.dataset import UNSPLIT, Dataset
from plainnet.data.images import DECODING
from plainnet.data.store import Decoder, keep
from plainnet.training.settings import Settings


class Labelled(NamedTuple):
    pixels: Sequence[np.ndarray]
    labels: Tensor


@dataclass(frozen=True)
class RunData:
    dataset: Dataset
    splits: dict[str, np.ndarray]
    train: Labelled
    validation: Labelled


def decode(dataset: Dataset, splits: dict[str, np.ndarray], settings: Settings, source: str) -> RunData:
    """`source` is where the data is now."""
    preprocessing, scale = settings.preprocessing, settings.recipe.augmentation.stored_scale(settings.preprocessing)
    method = ascii((settings.data, preprocessing.fit, preprocessing.levels, DECODING))
    whole = partial(preprocessing.rescale, scale=scale)
    for_training = Decoder(whole, f"{method} at {scale}", preprocessing.rescaled_bytes(dataset.sizes, scale), source)
    for_validation = Decoder(
        preprocessing.view, f"{method}: {preprocessing.describe()}", 3 * preprocessing.size**2, source
    )

    def labelled(rows: np.ndarray, pool: np.ndarray, decoder: Decoder) -> Labelled:
        return Labelled(
            keep(dataset, rows, np.sort(pool), decoder, settings.threads), torch.from_numpy(dataset.labels[rows])
        )

    pool = np.union1d(splits["train"], dataset.splits.get("train", dataset.splits.get(UNSPLIT, splits["train"])))
    held = splits.get("validation", np.arange(0))
    return RunData(dataset, splits, labelled(splits["train"], pool, for_training), labelled(held, held, for_validation))

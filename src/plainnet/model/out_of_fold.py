"""What cross-validation predicted for each training image. The final model has seen them all, so it keeps this."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from plainnet.data.dataset import Dataset
from plainnet.data.splits import NEVER_HELD_OUT, pack, unpack
from plainnet.errors import PlainnetError

MOST_OUTPUTS_KEPT = 3_000_000


@dataclass(frozen=True)
class OutOfFold:
    """All are packed, with an entry for each image that was held out."""

    signatures: str
    """The hashes of the files, and then those of their pixels."""
    folds: str
    outputs: str
    """Activated. Empty if they were too many."""

    def __post_init__(self) -> None:
        images = len(unpack(self.folds, "u1"))
        if not images or len(unpack(self.signatures)) != 2 * images or len(unpack(self.outputs, "<f4")) % images:
            raise ValueError("each image needs two hashes, a fold and its outputs")

    @classmethod
    def of(cls, dataset: Dataset, rows: np.ndarray, folds: np.ndarray, outputs: np.ndarray) -> Self:
        order = np.argsort(dataset.digests[rows], kind="stable")
        kept = outputs[order] if outputs.size <= MOST_OUTPUTS_KEPT else outputs[:0]
        return cls(pack(dataset.signatures(rows[order])), pack(folds[order], "u1"), pack(kept, "<f4"))

    def places(self, dataset: Dataset) -> np.ndarray:
        """For each image of the data, its entry here, or -1."""
        signatures = unpack(self.signatures).tolist()
        entries = {signature: place % (len(signatures) // 2) for place, signature in enumerate(signatures)}
        pairs = zip(dataset.digests.tolist(), dataset.pixel_digests.tolist(), strict=True)
        return np.array([entries.get(file, entries.get(pixels, -1)) for file, pixels in pairs])

    def share_found(self, dataset: Dataset) -> float:
        return len(np.setdiff1d(self.places(dataset), -1)) / len(unpack(self.folds, "u1"))

    def folds_in(self, dataset: Dataset) -> np.ndarray:
        """For each image of the data, the fold that held it or its group out, or NEVER_HELD_OUT."""
        folds = np.append(unpack(self.folds, "u1").astype(int), NEVER_HELD_OUT)[self.places(dataset)]
        owners = np.unique(dataset.units, return_inverse=True)[1]
        by_unit = np.full(owners.max() + 1, NEVER_HELD_OUT)
        np.maximum.at(by_unit, owners, folds)
        if (parted := np.flatnonzero((folds != NEVER_HELD_OUT) & (folds != by_unit[owners]))).size:
            raise PlainnetError(
                f"The model's folds part the group of {dataset.names[parted[0]]}, which would flatter the score. "
                "Train again with these groups."
            )
        return by_unit[owners]

    def outputs_at(self, places: np.ndarray, outputs: int) -> np.ndarray:
        kept = unpack(self.outputs, "<f4")
        if len(kept) != outputs * len(unpack(self.folds, "u1")):
            raise PlainnetError(
                f"The model has trained on these images, and holds no out-of-fold outputs for its {outputs:,} classes. "
                "That result is in its run's result.json and report."
            )
        return kept.reshape(-1, outputs)[places]

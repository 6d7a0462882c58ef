"""What a model remembers of its training, so that it is never scored on its own training images unawares."""

import base64
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Provenance:
    epochs_done: int
    epochs_planned: int
    validation_images: str
    """Packed digests."""
    training_images: str
    """Packed digests. Empty where the data had a held-out split of its own."""

    def __post_init__(self) -> None:
        for packed in (self.validation_images, self.training_images):
            unpack_digests(packed)


def pack_digests(digests: np.ndarray) -> str:
    return base64.b64encode(np.unique(digests).astype("<u8").tobytes()).decode()


def unpack_digests(packed: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed, validate=True), "<u8")

"""What a model remembers of its training, so that it is never scored on its own training images unawares."""

import base64
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Provenance:
    epochs_done: int
    epochs_planned: int
    validation_images: str
    """Packed digests."""
    training_images: str
    """Packed digests. They include those that the starting weights had trained on."""
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    """The loss and accuracy after each epoch, by their names in the run's history."""

    def __post_init__(self) -> None:
        for packed in (self.validation_images, self.training_images):
            unpack_digests(packed)


def pack_digests(digests: np.ndarray) -> str:
    return base64.b64encode(np.unique(digests).astype("<u8").tobytes()).decode()


def unpack_digests(packed: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed, validate=True), "<u8")

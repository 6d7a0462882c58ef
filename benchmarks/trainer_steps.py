"""The steps that `plainnet train` takes, loader and optimiser included, without a run folder."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from plainnet.data.reading import Reading
from plainnet.data.sources import read_dataset
from plainnet.training.config import Config
from plainnet.training.interruptions import Interruptions
from plainnet.training.run_folder import RunFolder
from plainnet.training.setup import set_up
from plainnet.training.train import Trainer, resolved


def make_trainer(data: Path, **options: object) -> Trainer:
    setup = set_up(
        resolved(Config(**options), explain=False), read_dataset(str(data), Reading(group="none")), None, None
    )
    images = setup.load_images()
    preprocessing = setup.settings.preprocessing.fitted_to([images["train"][0]])
    setup = replace(setup, settings=replace(setup.settings, preprocessing=preprocessing))
    return Trainer(setup, images, RunFolder(data / "never written"), Interruptions())


def our_steps(trainer: Trainer, factor: float = 0.01) -> Iterator[int]:
    """At this share of the full rates."""
    for epoch in itertools.count():
        for batch in trainer.batches.epoch(epoch):
            trainer.step(batch, factor)
            yield batch.whole

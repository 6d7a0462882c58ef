"""What a comparison's runs add up to: means, their spread, and whether a difference is more than noise."""

import io
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from plainnet.errors import PlainnetError
from plainnet.files import write_file
from plainnet.outputs import MAKER, check_replaceable
from plainnet.spreadsheet import write_table
from plainnet.training.history import Epoch

_TRAINING_ERROR = 0.25  # the mark in the AlexNet paper's figure 1


class Trial(NamedTuple):
    top1: float
    images: int
    history: list[Epoch]


Trials = Sequence[Trial | None]
"""One for each seed. None for a run that diverged."""


@dataclass(frozen=True, kw_only=True)
class Arm:
    """Accuracies are on validation images, as fractions of 1. None where a figure cannot be had."""

    value: str
    top1: float | None
    deviation: float | None
    """The standard deviation between seeds."""
    difference: float | None
    """From the first arm."""
    margin: float | None
    """Half the 95% interval of that difference, by a paired t-test."""
    verdict: str
    epochs_to_25_percent_error: float | None
    """On the training batches, between epochs. None unless every seed got there."""
    seconds: float | None
    """For the epochs of one run."""


def judge(labels: Sequence[str], trials: Sequence[Trials]) -> list[Arm]:
    arms = []
    for label, own in zip(labels, trials, strict=True):
        done = [trial for trial in own if trial is not None]
        scores, epochs = [trial.top1 for trial in done], [_epochs_to_mark(trial.history) for trial in done]
        difference, margin, verdict = (None, None, "baseline") if own is trials[0] else _against(own, trials[0])
        arm = Arm(
            value=label,
            top1=statistics.mean(scores) if done else None,
            deviation=statistics.stdev(scores) if len(done) > 1 else None,
            difference=difference,
            margin=margin,
            verdict=verdict if len(done) == len(own) else f"diverged in {len(own) - len(done)} of {len(own)} runs",
            epochs_to_25_percent_error=statistics.mean(epochs) if done and math.inf not in epochs else None,
            seconds=statistics.mean(sum(row.seconds for row in trial.history) for trial in done) if done else None,
        )
        arms.append(arm)
    return arms


def _against(own: Trials, baseline: Trials) -> tuple[float | None, float | None, str]:
    from scipy.stats import t

    pairs = [(ours, theirs) for ours, theirs in zip(own, baseline, strict=True) if ours and theirs]
    differences = [ours.top1 - theirs.top1 for ours, theirs in pairs]
    if len(pairs) < 2:
        return differences[0] if pairs else None, None, "too few seeds to tell from noise"
    deviation = max(statistics.stdev(differences), 1 / pairs[0][0].images)  # scores move in steps of one image
    mean, margin = statistics.mean(differences), float(t.ppf(0.975, len(pairs) - 1)) * deviation / len(pairs) ** 0.5
    return mean, margin, "within the noise" if abs(mean) <= margin else "better" if mean > 0 else "worse"


def _epochs_to_mark(history: Sequence[Epoch]) -> float:
    before = 1.0
    for row in history:
        if (error := 1 - row.train_top1) <= _TRAINING_ERROR:
            return row.epoch - (_TRAINING_ERROR - error) / (before - error)
        before = error
    return math.inf


def check_verdict_folder(folder: Path) -> None:
    if any(os.path.lexists(place) and not place.is_dir() for place in (folder, *folder.parents)):
        raise PlainnetError(f"Cannot make the folder {folder}: a file is in its way. Choose another --out.")
    for suffix in (".csv", ".png"):
        check_replaceable(folder / f"comparison{suffix}", suffix)


def write_verdict(folder: Path, setting: str, arms: Sequence[Arm], trials: Sequence[Trials]) -> None:
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / "comparison.csv", ({"setting": setting, **asdict(arm)} for arm in arms))
    figure = Figure((9.6, 3.6), layout="constrained")
    means, curves = figure.subplots(1, 2)
    for place, (arm, own) in enumerate(zip(arms, trials, strict=True)):
        for trial in filter(None, own):
            means.plot(place + 0.1, 100 * trial.top1, ".", color=f"C{place}", alpha=0.5)
            errors = [100 * (1 - row.train_top1) for row in trial.history]
            curves.plot(range(1, len(errors) + 1), errors, ".-", color=f"C{place}", alpha=0.7)
        if arm.top1 is not None:
            means.errorbar(place, 100 * arm.top1, 100 * (arm.deviation or 0), fmt="o", color=f"C{place}", capsize=4)
    means.set_xticks(range(len(arms)), [arm.value for arm in arms], parse_math=False)
    means.set(xlim=(-0.5, len(arms) - 0.5), xlabel=setting, ylabel="Validation accuracy, %")
    means.set_title("Mean, standard deviation, and each seed", fontsize="medium")
    curves.set(xlabel="Epoch", ylabel="Training error, %")
    curves.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=130, metadata={"Software": MAKER})
    write_file(folder / "comparison.png", picture.getvalue())

"""Train each value of one setting on the same seeds, and judge them on validation images alone."""

import hashlib
import io
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from plainnet.arguments import type_checked
from plainnet.data.findings import tell
from plainnet.data.reading import Reading
from plainnet.data.sources import DataSource, locate, read_dataset
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.files import user_path, write_file
from plainnet.nets.options import Options
from plainnet.outputs import MAKER, check_replaceable
from plainnet.runtime import computing
from plainnet.spreadsheet import write_table
from plainnet.tasks import TASKS
from plainnet.terminal import say, silenced
from plainnet.training.config import Config
from plainnet.training.resume import resume
from plainnet.training.run_folder import Epoch, RunFolder
from plainnet.training.setup import Setup, set_up, starting_point, with_weights_on_file
from plainnet.training.train import resolved, start_run

_VALIDATION_SHARE = 0.1  # `train`'s own 500 images would hide most differences
_TRAINING_ERROR = 0.25  # the mark in the AlexNet paper's figure 1
_OF_THE_SPLIT = ("split", "split_seed", "test", "validation")
_FIXED = ("data", "seed", "out", "quiet", *_OF_THE_SPLIT, *Reading.declarations())
# These change nothing, or act only through the rows, the weights, the recipe and the preprocessing.
_INDIRECT = (
    "threads",
    "weights",
    "train_images",
    "train_from",
    "fine_tune",
    "balance",
    "fit",
    "scale",
    "layer_schedule",
)


class Trial(NamedTuple):
    score: float
    images: int
    history: list[Epoch]


Trials = Sequence[Trial | None]
"""One for each seed. None for a run that diverged."""


@dataclass(frozen=True, kw_only=True)
class Arm:
    """Scores are on validation images, as fractions of 1. None where a figure cannot be had."""

    value: str
    top1: float | None
    """The score, if the task is classes."""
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
    score: float | None
    """The mean of the comparison's figure."""


@dataclass(frozen=True)
class Comparison:
    setting: str
    arms: list[Arm]
    folder: Path
    """Holds comparison.csv and comparison.png."""
    figure: str
    """What the scores are: top1, mean_ap or r2."""


@type_checked()
def compare(
    data: DataSource,
    setting: str,
    values: Sequence[Any],
    *,
    seeds: int = 3,
    out: str | os.PathLike[str] | None = None,
    arms: str | os.PathLike[str] = "runs/arms",
    quiet: bool = False,
    **settings: Any,
) -> Comparison:
    """Train with each of `values` for `setting`, any keyword of `train`. None stands for its default.

    Runs are kept in `arms` under a hash of all that decides their result. So a stopped comparison goes on when it is
    called again, and comparisons share the arms that they have in common.
    """
    _check(setting, values, seeds, settings)
    given = {name: value for name, value in with_weights_on_file(settings).items() if value is not None}
    given = ({} if "split" in given else {"validation": _VALIDATION_SHARE}) | given
    if setting in ("arch", *Options.declarations()):  # late layers would hide what depth does, and favour some arms
        given = {"layer_schedule": False} | given
    configs = [Config.from_keywords(given | ({} if value is None else {setting: value})) for value in values]
    labels = [_label(None if v is None else getattr(c, setting)) for v, c in zip(values, configs, strict=True)]
    located = locate(data)
    with silenced(quiet):
        configs = [resolved(config, explain=config is configs[0]) for config in configs]
        with computing(configs[0]):
            tell(dataset := read_dataset(located, configs[0].reading()))

        def set_up_arm(config: Config, seed: int) -> Setup:
            setup = set_up(replace(config, seed=seed), dataset, *starting_point(config))
            if "validation" not in setup.splits:
                raise PlainnetError("A comparison is judged on validation images, and has none. Raise --validation.")
            return replace(setup, settings=replace(setup.settings, scores_test=False))

        names = [_name(set_up_arm(config, 0)) for config in configs]  # so that a bad value is found before training
        if len(set(names)) < len(names):
            raise PlainnetError(f"Two of the values for {setting} give the same run. Choose values that differ.")
        folder = user_path(out or f"runs/compare-{setting}-{_hash(names, seeds)[:6]}")
        check_verdict_folder(folder)
        trials: list[list[Trial | None]] = [[] for _ in values]
        for seed in range(seeds):
            for label, config, own in zip(labels, configs, trials, strict=True):
                say(f"{setting} = {label}, seed {seed} of 0 to {seeds - 1}")
                setup = set_up_arm(config, seed)
                own.append(_trial(setup, located, RunFolder(user_path(arms) / _name(setup))))
        figure = TASKS[dataset.task].headline
        comparison = Comparison(setting, judge(labels, trials, figure), folder, figure)
        write_verdict(comparison, trials)
        return comparison


def _check(setting: str, values: Sequence[Any], seeds: int, settings: dict[str, Any]) -> None:
    if setting in _FIXED or "seed" in settings:
        name = setting if setting in _FIXED else "seed"
        raise PlainnetError(f"A comparison cannot vary or set {name}: every arm gets the same images and seeds.")
    if setting == "folds" or settings.get("folds"):
        raise PlainnetError("A comparison repeats over seeds, not folds. Raise --seeds, and leave out --folds.")
    if settings.get(setting) is not None:
        raise PlainnetError(f"{setting} is both varied and set. Leave one out.")
    if len(values) < 2:
        raise PlainnetError(f"Give at least two values for {setting}, as in --vary {setting}=A,B.")
    if seeds < 1:
        raise PlainnetError(f"seeds must be at least 1, not {seeds}.")


def _label(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ":".join(map(str, value)) or "none"
    return "default" if value is None else ("on" if value else "off") if isinstance(value, bool) else str(value)


def _hash(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _name(setup: Setup) -> str:
    """The same for two runs that would train the same network in the same way, however each was asked for."""
    facts = asdict(replace(setup.settings, data=""))
    for name in (
        *_INDIRECT,
        *_OF_THE_SPLIT,
        *Options.declarations(),
        *facts["recipe"],
        *facts["recipe"]["augmentation"],
    ):
        facts["config"].pop(name, None)
    weights = hashlib.sha256()
    for tensor in setup.start.net.state_dict().values() if setup.start else ():
        weights.update(tensor.contiguous().numpy().data)
    rows = {name: rows.tolist() for name, rows in setup.splits.items()}
    return f"{setup.settings.config.arch}-{_hash(facts, setup.layers(), weights.digest(), rows)[:12]}"


def _trial(setup: Setup, data: DataSource, folder: RunFolder) -> Trial | None:
    """None for a run that diverged, which is a finding and no reason to stop."""
    try:
        if folder.is_finished():  # `resume` would load its model for nothing
            say(f"{folder.path} has already finished.")
        elif folder.settings_file.exists():
            resume(folder.path, data=data)
        else:
            with computing(setup.settings.config):
                start_run(setup, folder)
    except NotFiniteError as error:
        say(str(error))
        return None
    task = TASKS[setup.dataset.task]
    result = folder.read_result(task)
    if (figure := getattr(result, task.headline)) is None:
        raise PlainnetError(
            f"The validation images are too few, or too alike, for {task.headline}. Raise --validation."
        )
    return Trial(figure, result.images, folder.read_history())


def judge(labels: Sequence[str], trials: Sequence[Trials], figure: str = "top1") -> list[Arm]:
    arms = []
    for label, own in zip(labels, trials, strict=True):
        done = [trial for trial in own if trial is not None]
        scores = [trial.score for trial in done]
        epochs = [_epochs_to_mark(trial.history) for trial in done]
        difference, margin, verdict = (None, None, "baseline") if own is trials[0] else _against(own, trials[0])
        arm = Arm(
            value=label,
            top1=statistics.mean(scores) if done and figure == "top1" else None,
            score=statistics.mean(scores) if done else None,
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
    differences = [ours.score - theirs.score for ours, theirs in pairs]
    if len(pairs) < 2:
        return differences[0] if pairs else None, None, "too few seeds to tell from noise"
    deviation = max(statistics.stdev(differences), 1 / pairs[0][0].images)  # scores move in steps of one image
    mean = statistics.mean(differences)
    margin = float(t.ppf(0.975, len(pairs) - 1)) * deviation / len(pairs) ** 0.5
    return mean, margin, "within the noise" if abs(mean) <= margin else "better" if mean > 0 else "worse"


def _epochs_to_mark(history: Sequence[Epoch]) -> float:
    before = 1.0
    for row in history:
        if (error := 1 - row.train_metric) <= _TRAINING_ERROR:
            return row.epoch - (_TRAINING_ERROR - error) / (before - error)
        before = error
    return math.inf


def check_verdict_folder(folder: Path) -> None:
    if any(os.path.lexists(place) and not place.is_dir() for place in (folder, *folder.parents)):
        raise PlainnetError(f"Cannot make the folder {folder}: a file is in its way. Choose another --out.")
    for suffix in (".csv", ".png"):
        check_replaceable(folder / f"comparison{suffix}", suffix)


def write_verdict(comparison: Comparison, trials: Sequence[Trials]) -> None:
    from matplotlib.figure import Figure

    folder = comparison.folder
    setting = comparison.setting
    arms = comparison.arms
    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / "comparison.csv", ({"setting": setting, **asdict(arm)} for arm in arms))
    figure = Figure((9.6, 3.6), layout="constrained")
    means, curves = figure.subplots(1, 2)
    for place, (arm, own) in enumerate(zip(arms, trials, strict=True)):
        for trial in filter(None, own):
            means.plot(place + 0.1, 100 * trial.score, ".", color=f"C{place}", alpha=0.5)
            errors = [100 * (1 - row.train_metric) for row in trial.history]
            curves.plot(range(1, len(errors) + 1), errors, ".-", color=f"C{place}", alpha=0.7)
        if arm.score is not None:
            means.errorbar(place, 100 * arm.score, 100 * (arm.deviation or 0), fmt="o", color=f"C{place}", capsize=4)
    means.set_xticks(range(len(arms)), [arm.value for arm in arms], parse_math=False)
    means.set(xlim=(-0.5, len(arms) - 0.5), xlabel=setting, ylabel=f"Validation {comparison.figure}, %")
    means.set_title("Mean, standard deviation, and each seed", fontsize="medium")
    curves.set(xlabel="Epoch", ylabel="Training error, %")
    curves.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=130, metadata={"Software": MAKER})
    write_file(folder / "comparison.png", picture.getvalue())

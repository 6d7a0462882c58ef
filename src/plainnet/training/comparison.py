"""Train each value of one setting on the same seeds, and judge them on validation images alone."""

import hashlib
import inspect
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from plainnet.arguments import as_type, type_checked
from plainnet.data.sources import DataSource, locate, read_located
from plainnet.devices import choose_device
from plainnet.errors import NotFiniteError, PlainnetError
from plainnet.files import user_path
from plainnet.nets.options import vary as vary_network
from plainnet.runtime import choose_threads
from plainnet.terminal import say, silenced
from plainnet.training.folder import RunFolder
from plainnet.training.run import Plan, carry_out, make_plan, make_request, resume, train
from plainnet.training.verdict import Arm, Trial, check_verdict_folder, judge, write_verdict

_VALIDATION_SHARE = 0.1  # `train`'s own 500 images would hide most differences
_FIXED = ("data", "seed", "out", "quiet", "validation")


@dataclass(frozen=True)
class Comparison:
    setting: str
    arms: list[Arm]
    folder: Path
    """Holds comparison.csv and comparison.png."""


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
    hints = train.__annotations__
    given = {name: as_type(name, value, hints.get(name, Any)) for name, value in settings.items() if value is not None}
    values = [value if value is None else as_type(setting, value, hints.get(setting, Any)) for value in values]
    settings = {"validation": _VALIDATION_SHARE} | given
    with silenced(quiet):
        if setting != "device":  # once, so that its reason is given once
            settings["device"] = str(choose_device(settings.get("device", "auto"), explain=True))
        dataset = read_located(locate(data), choose_threads(settings.get("threads")))

        def plan_for(value: Any, seed: int) -> Plan:
            given = inspect.signature(train).bind(
                data, seed=seed, **settings, **({} if value is None else {setting: value})
            )
            given.apply_defaults()
            plan = make_plan(make_request(given.arguments), dataset)
            if "validation" not in plan.splits:
                raise PlainnetError(
                    "A comparison is judged on validation images, and there are none. Raise --validation."
                )
            return replace(plan, settings=replace(plan.settings, scores_test=False))

        names = [_name(plan_for(value, 0)) for value in values]  # so that a bad value is found before any training
        if len(set(names)) < len(names):
            raise PlainnetError(f"Two of the values for {setting} give the same run. Choose values that differ.")
        folder = user_path(out or f"runs/compare-{setting}-{_hash(names, seeds)[:6]}")
        check_verdict_folder(folder)
        trials: list[list[Trial | None]] = [[] for _ in values]
        for seed in range(seeds):
            for value, own in zip(values, trials, strict=True):
                say(f"{setting} = {_label(value)}, seed {seed} of 0 to {seeds - 1}")
                plan = plan_for(value, seed)
                own.append(_trial(plan, RunFolder(user_path(arms) / _name(plan))))
        judged = judge(list(map(_label, values)), trials)
        write_verdict(folder, setting, judged, trials)
        return Comparison(setting, judged, folder)


def _check(setting: str, values: Sequence[Any], seeds: int, settings: dict[str, Any]) -> None:
    if setting in _FIXED or "seed" in settings:
        name = setting if setting in _FIXED else "seed"
        raise PlainnetError(f"A comparison cannot vary or set {name}: every arm gets the same images and seeds.")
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


def _name(plan: Plan) -> str:
    """The same for two plans that would train the same network in the same way, however each was asked for."""
    settings, weights = plan.settings, hashlib.sha256()
    for tensor in plan.start.net.state_dict().values() if plan.start else ():
        weights.update(tensor.contiguous().numpy().data)
    facts = {
        name: value for name, value in asdict(settings).items() if name not in ("data", "options", "weights", "threads")
    }
    rows = {name: rows.tolist() for name, rows in plan.splits.items()}
    digest = _hash(facts, vary_network(settings.architecture, settings.options), weights.digest(), rows)
    return f"{settings.architecture}-{digest[:12]}"


def _trial(plan: Plan, folder: RunFolder) -> Trial | None:
    """None for a run that diverged, which is a finding and no reason to stop."""
    try:
        if folder.is_finished():  # `resume` would load its model for nothing
            say(f"{folder.path} has already finished.")
        elif folder.settings_file.exists():
            resume(folder.path, data=plan.settings.data)
        else:
            carry_out(plan, folder)
    except NotFiniteError as error:
        say(str(error))
        return None
    result = folder.read_result()
    return Trial(result.top1, result.images, folder.read_history())

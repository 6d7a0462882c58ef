"""The files of a run. Each is replaced whole, and the checkpoint alone says how far the run has got."""

import csv
import io
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass, field, fields, replace
from pathlib import Path, PurePath
from typing import Any, Self

import filelock
import numpy as np
import pydantic
from torch import Tensor

from plainnet.data.dataset import CHANGED, Dataset, Skipped
from plainnet.data.known import RUN_MARKER
from plainnet.data.splits import NEVER_HELD_OUT, pack, unpack
from plainnet.data.survey import warn_of
from plainnet.errors import PlainnetError, WriteError
from plainnet.files import PARTIAL_SUFFIX, check_new_or_empty, remove, scratch_folder, write_file
from plainnet.model import Model, file, load
from plainnet.model.description import Description
from plainnet.processes import rank_zero_only
from plainnet.tasks import Task
from plainnet.terminal import warn
from plainnet.training.setup import Settings, Setup

_LAST_HISTORY = "history.final.csv"
_LOCK = ".lock"
_UNFINISHED = f".*{PARTIAL_SUFFIX}"


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """Training figures are on the augmented batches, as they were met."""

    epoch: int
    learning_rate: float
    """At the epoch's last step."""
    train_loss: float
    train_metric: float
    validation_loss: float | None
    validation_metric: float | None
    seconds: float


@dataclass(frozen=True)
class Partway:
    """How far the epoch after the last whole one has got."""

    steps: int = 0
    loss: float = 0.0
    metric: float = 0.0
    """Both summed over the images so far."""
    seconds: float = 0.0


@dataclass(frozen=True)
class Progress:
    history: list[Epoch]
    partway: Partway


@dataclass(frozen=True)
class _Rows:
    temperature: float


def named_columns(history: Sequence[Epoch], task: Task) -> dict[str, list[Any]]:
    """As history.csv and the curves have them, where the metric goes by its own name."""
    names = [column.name for column in fields(Epoch)]
    return {name.replace("metric", task.metric): [getattr(row, name) for row in history] for name in names}


@dataclass(kw_only=True, eq=False)
class TrainedModel(Model):
    """A model, with the run that made it."""

    run: Path
    result: Any
    """Its task's `Score`."""


@dataclass(frozen=True)
class SplitRows:
    """A run's split as rows of its data, and how they are found again if some have gone."""

    rows: dict[str, list[int]]
    keys: str = ""
    """Each row's `Dataset.keys`, packed."""
    test_names: list[str] = field(default_factory=list)
    folds: list[int] | None = None
    """For cross-validation: the fold of each training image."""

    def __post_init__(self) -> None:
        if self.keys and len(self.test_names) != len(self.rows.get("test", ())):
            raise ValueError("each test image needs a name")
        unpack(self.keys)
        if self.folds is not None:
            held = set(self.folds) - {NEVER_HELD_OUT}
            if len(self.folds) != len(self.rows.get("train", ())) or not held or held != set(range(len(held))):
                raise ValueError("each training image needs a fold")

    @classmethod
    def of(cls, setup: Setup) -> Self:
        rows = {name: own.tolist() for name, own in setup.splits.items()}
        names = [setup.dataset.names[row] for row in rows.get("test", ())]
        return cls(rows, pack(setup.dataset.keys()), names, None if setup.folds is None else setup.folds.tolist())

    def checked(self, images: int, origin: Path) -> dict[str, np.ndarray]:
        splits = {name: np.array(rows) for name, rows in self.rows.items()}
        listed = np.concatenate([np.arange(0), *splits.values()])
        is_divided = "train" in splits and (len(splits) > 1 or self.folds)
        if not is_divided or len(np.intersect1d(listed, np.arange(images))) < len(listed):
            raise PlainnetError(f"{origin} is damaged: it lists an image twice, or one that is not there.")
        return splits

    def without_lost_tests(self, dataset: Dataset, origin: Path) -> tuple[Dataset, dict[str, np.ndarray]] | None:
        """For data that has changed. None unless only some of its test images have, which steer nothing."""
        if not self.keys:
            return None
        keys = unpack(self.keys)
        recorded = self.checked(len(keys), origin)
        unclaimed = defaultdict(list)
        for row, key in reversed(list(enumerate(dataset.keys().tolist()))):
            unclaimed[key].append(row)
        splits = {
            name: np.array([unclaimed[key].pop() if unclaimed[key] else -1 for key in keys[recorded[name]].tolist()])
            for name in sorted(recorded, key=lambda name: name == "test")  # of two copies, it is the test one that went
        }
        tests = splits.pop("test", np.arange(0))
        if any(rows.min() < 0 for rows in splits.values()) or (tests < 0).all() or (tests >= 0).all():
            return None
        gone = [name for name, row in zip(self.test_names, tests, strict=True) if row < 0]
        newcomers = {_ending(dataset.names[row]) for rows in unclaimed.values() for row in rows}
        if not newcomers <= set(map(_ending, gone)):  # an image was added, or moved to another class
            return None
        named = {_ending(each.name) for each in dataset.skipped}
        lost = [Skipped(name, CHANGED) for name in gone if _ending(name) not in named]
        warn_of(lost)
        return replace(dataset, skipped=dataset.skipped + lost), splits | {"test": tests[tests >= 0]}


def _ending(name: str) -> tuple[str, ...]:
    """What stays of a path when the data is moved."""
    return PurePath(name).parts[-2:]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / RUN_MARKER
        self.splits_file = path / "splits.json"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.history_file = path / "history.csv"
        self.model_file = path / file.MODEL_FILE
        self.result_file = path / "result.json"
        self.report_file = path / "report.html"
        self.folds_folder = path / "folds"
        self.features_file = path / "features.safetensors"
        self._history_is_held = False

    @rank_zero_only
    def check_unused(self) -> None:
        if self.settings_file.exists():
            raise PlainnetError(f"{self.path} already holds a run. Choose another --out, or use `plainnet resume`.")
        left_by_a_kill = (_LOCK, _UNFINISHED, self.splits_file.name)
        check_new_or_empty(self.path, besides=left_by_a_kill if (self.path / _LOCK).exists() else ())

    @rank_zero_only
    def is_finished(self) -> bool:
        return self.result_file.exists() and self.model_file.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands from writing to the folder, and clear away what a killed one left."""
        with ExitStack() as held:
            rank_zero_only(self._lock)(held)
            yield

    def _lock(self, held: ExitStack) -> None:
        try:
            held.enter_context(filelock.FileLock(self.path / _LOCK).acquire(blocking=False))
            for leftover in self.path.glob(_UNFINISHED):
                remove(leftover)
        except filelock.Timeout:
            raise PlainnetError(f"Another command is training in {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise PlainnetError(f"Cannot write in {self.path}: {error.strerror}.") from error

    @rank_zero_only
    def begin(self, setup: Setup, or_next: bool = False) -> "RunFolder":
        """A new folder appears with all that `resume` needs. With `or_next`, a taken name gets -2, and so on."""
        if self.path.exists() and not or_next:
            with self.locked():
                self.check_unused()
                self._write_setup(setup)
            return self
        numbered = (self.path.with_name(f"{self.path.name}-{number}") for number in itertools.count(2))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(self.path.parent) as draft:
                RunFolder(draft)._write_setup(setup)
                for path in itertools.chain([self.path], numbered if or_next else ()):
                    if _claim(draft, path):
                        return RunFolder(path)
        except OSError as error:
            raise PlainnetError(
                f"Cannot make the folder {self.path}: {error.strerror}. Choose another --out."
            ) from error
        raise PlainnetError(f"Another command has just taken {self.path}. Choose another --out.")

    def _write_setup(self, setup: Setup) -> None:
        write_file(self.splits_file, file.dump_record(SplitRows.of(setup)).encode())
        write_file(self.settings_file, file.dump_record(setup.settings, indent=2).encode())

    def _has_foreign_settings(self) -> bool:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return "format_version" not in json.loads(self.settings_file.read_bytes())
        return False

    @rank_zero_only
    def read_settings(self) -> Settings:
        if not self.settings_file.exists() or self._has_foreign_settings():
            raise PlainnetError(f"There is no run at '{self.path}'. Give a folder that `plainnet train` made.")
        return _read(self.settings_file, Settings)

    @rank_zero_only
    def read_splits(self) -> SplitRows:
        return _read(self.splits_file, SplitRows)

    @rank_zero_only
    def check_resumable(self) -> None:
        """Without its checkpoint a run starts from the beginning, and would replace its model with a worse one."""
        if not self.checkpoint_file.exists() and self.model_file.exists():
            raise PlainnetError(
                f"{self.checkpoint_file} is missing, so the run cannot go on. Put it back. {self.model_file} is "
                "untouched: `plainnet evaluate` scores it, and `plainnet train --weights` starts a new run from it."
            )

    @rank_zero_only
    def epochs_in_model(self) -> int:
        with suppress(PlainnetError):
            model = file.parse_record(file.read_record(self.model_file), Description, self.model_file)
            return model.provenance.epochs_done if model.provenance else 0
        return 0

    @rank_zero_only
    def write_checkpoint(self, state: dict[str, Tensor], progress: Progress) -> None:
        file.write_tensors(self.checkpoint_file, state, progress)

    @rank_zero_only
    def read_checkpoint(self) -> tuple[dict[str, Tensor], Progress] | None:
        if not self.checkpoint_file.exists():
            return None
        state, record = file.read_safetensors(self.checkpoint_file)
        progress = file.parse_record(record or "", Progress, self.checkpoint_file)
        file.check_checksum(state, record, self.checkpoint_file)
        return state, progress

    @rank_zero_only
    def write_rows(self, path: Path, rows: Tensor, temperature: float = 1.0) -> None:
        """Work in hand, with a row for each image: features, or a fold's outputs."""
        file.write_tensors(path, {"rows": rows}, _Rows(temperature))

    @rank_zero_only
    def read_rows(self, path: Path, most: int, columns: int) -> tuple[Tensor, float] | None:
        """With the temperature. None if they are missing or damaged, since they can be made again."""
        with suppress(PlainnetError, KeyError):
            tensors, record = file.read_safetensors(path)
            file.check_checksum(tensors, record, path)
            if (rows := tensors["rows"]).shape[1:] == (columns,) and len(rows) <= most:
                return rows, file.parse_record(record or "", _Rows, path).temperature
        return None

    @rank_zero_only
    def fold(self, number: int) -> "RunFolder":
        (path := self.folds_folder / str(number)).mkdir(parents=True, exist_ok=True)
        return RunFolder(path)

    @rank_zero_only
    def clear(self, *paths: Path) -> None:
        for path in paths:
            with suppress(OSError):
                remove(path)

    @rank_zero_only
    def write_history(self, history: list[Epoch], task: Task, is_last: bool = False) -> None:
        """It only repeats the checkpoint, so the run goes on if it cannot be replaced, as when Excel has it open."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([named_columns([], task), *map(astuple, history)])
        try:
            write_file(self.history_file, text.getvalue().encode())
        except WriteError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            if is_last:
                write_file(whole := self.path / _LAST_HISTORY, text.getvalue().encode())
                warn(f"Another program has {self.history_file} open, so the whole history is in {whole}.")
            elif not self._history_is_held:
                warn(f"Another program has {self.history_file} open. It is brought up to date once that closes it.")
            self._history_is_held = True

    def read_history(self) -> list[Epoch]:
        table = whole if (whole := self.path / _LAST_HISTORY).exists() else self.history_file
        try:
            _, *rows = csv.DictReader(table.read_text(encoding="utf-8").splitlines(), [c.name for c in fields(Epoch)])
            cells = [{name: cell or None for name, cell in row.items()} for row in rows]
            return pydantic.TypeAdapter(list[Epoch]).validate_python(cells)
        except (OSError, ValueError) as error:
            raise PlainnetError(f"{table} is missing or damaged. Delete the run to train it again.") from error

    @rank_zero_only
    def write_result(self, result: Any) -> None:
        write_file(self.result_file, file.dump_record(result, indent=2).encode())

    @rank_zero_only
    def read_result(self, task: Task) -> Any:
        return _read(self.result_file, task.Score)

    def trained_model(self, device: str) -> TrainedModel:
        model = rank_zero_only(load)(self.model_file)
        model.net.to(device)
        return TrainedModel(**vars(model), run=self.path, result=self.read_result(model.task))


def _read[Record](path: Path, kind: type[Record]) -> Record:
    try:
        return file.parse_record(path.read_bytes(), kind, path)
    except OSError as error:
        raise PlainnetError(f"Cannot read {path}: {error.strerror}.") from error


def _claim(draft: Path, path: Path) -> bool:
    """Of two commands that rename their drafts to one path, one fails."""
    if os.path.lexists(path):
        return False
    try:
        draft.rename(path)
    except OSError:
        if not os.path.lexists(path):
            raise
        return False
    return True

"""The files of a run. Each is replaced whole, and the checkpoint alone says how far the run has got."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import filelock
import numpy as np
import pydantic
from torch import Tensor

from plainnet.data.dataset import Dataset
from plainnet.data.known import RUN_MARKER
from plainnet.errors import PlainnetError, WriteError
from plainnet.files import PARTIAL_SUFFIX, check_new_or_empty, remove, scratch_folder, write_file
from plainnet.model import Model
from plainnet.model.file import (
    MODEL_FILE,
    Record,
    check_checksum,
    dump_record,
    parse_record,
    read_record,
    read_safetensors,
    write_tensors,
)
from plainnet.model.model import Description
from plainnet.processes import first_only
from plainnet.terminal import warn
from plainnet.training.history import Epoch, Partway
from plainnet.training.recorded_splits import RecordedSplits
from plainnet.training.settings import Settings

_LAST_HISTORY = "history.final.csv"
_LOCK, _UNFINISHED = ".lock", f".*{PARTIAL_SUFFIX}"


@dataclass(frozen=True)
class _Progress:
    history: list[Epoch]
    partway: Partway = field(default_factory=Partway)


@dataclass(frozen=True, kw_only=True)
class Result:
    split: str
    images: int
    top1: float
    top5: float
    top1_interval: list[float] | None = None
    balanced_top1: float | None = None
    skipped: int = 0
    temperature: float


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file, self.splits_file = path / RUN_MARKER, path / "splits.json"
        self.checkpoint_file, self.history_file = path / "checkpoint.safetensors", path / "history.csv"
        self.model_file, self.result_file = path / MODEL_FILE, path / "result.json"
        self.report_file = path / "report.html"
        self._history_is_held = False

    @first_only
    def check_unused(self) -> None:
        if self.settings_file.exists():
            raise PlainnetError(f"{self.path} already holds a run. Choose another --out, or use `plainnet resume`.")
        left_by_a_kill = (_LOCK, _UNFINISHED, self.splits_file.name)
        check_new_or_empty(self.path, besides=left_by_a_kill if (self.path / _LOCK).exists() else ())

    @first_only
    def is_finished(self) -> bool:
        return self.result_file.exists() and self.model_file.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands from writing to the folder, and clear away what a killed one left."""
        with ExitStack() as held:
            first_only(self._lock)(held)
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

    @first_only
    def begin(
        self, settings: Settings, dataset: Dataset, rows: dict[str, np.ndarray], or_next: bool = False
    ) -> "RunFolder":
        """A new folder appears with all that `resume` needs. With `or_next`, a taken name gets -2, and so on."""
        splits = RecordedSplits.of(dataset, rows)
        if self.path.exists() and not or_next:
            with self.locked():
                self.check_unused()
                self._write_plan(settings, splits)
            return self
        numbered = (self.path.with_name(f"{self.path.name}-{number}") for number in itertools.count(2))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(self.path.parent) as draft:
                RunFolder(draft)._write_plan(settings, splits)
                for path in itertools.chain([self.path], numbered if or_next else ()):
                    if _claim(draft, path):
                        return RunFolder(path)
        except OSError as error:
            raise PlainnetError(
                f"Cannot make the folder {self.path}: {error.strerror}. Choose another --out."
            ) from error
        raise PlainnetError(f"Another command has just taken {self.path}. Choose another --out.")

    def _write_plan(self, settings: Settings, splits: RecordedSplits) -> None:
        write_file(self.splits_file, dump_record(splits).encode())
        write_file(self.settings_file, dump_record(settings, indent=2).encode())

    def _has_foreign_settings(self) -> bool:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return "format_version" not in json.loads(self.settings_file.read_bytes())
        return False

    @first_only
    def read_settings(self) -> Settings:
        if not self.settings_file.exists() or self._has_foreign_settings():
            raise PlainnetError(f"There is no run at '{self.path}'. Give a folder that `plainnet train` made.")
        return _read(self.settings_file, Settings)

    @first_only
    def read_splits(self) -> RecordedSplits:
        return _read(self.splits_file, RecordedSplits)

    @first_only
    def check_resumable(self) -> None:
        """Without its checkpoint a run starts from the beginning, and would replace its model with a worse one."""
        if not self.checkpoint_file.exists() and self.model_file.exists():
            raise PlainnetError(
                f"{self.checkpoint_file} is missing, so the run cannot go on. Put it back. {self.model_file} is "
                "untouched: `plainnet evaluate` scores it, and `plainnet train --weights` starts a new run from it."
            )

    @first_only
    def epochs_in_model(self) -> int:
        with suppress(PlainnetError):
            model = parse_record(read_record(self.model_file), Description, self.model_file)
            return model.provenance.epochs_done if model.provenance else 0
        return 0

    @first_only
    def write_model(self, model: Model) -> None:
        model.write(self.model_file)

    @first_only
    def write_checkpoint(self, state: dict[str, Tensor], history: list[Epoch], partway: Partway) -> None:
        write_tensors(self.checkpoint_file, state, _Progress(history, partway))

    @first_only
    def read_checkpoint(self) -> tuple[dict[str, Tensor], list[Epoch], Partway] | None:
        if not self.checkpoint_file.exists():
            return None
        state, record = read_safetensors(self.checkpoint_file)
        progress = parse_record(record or "", _Progress, self.checkpoint_file)
        check_checksum(state, record, self.checkpoint_file)
        return state, progress.history, progress.partway

    @first_only
    def write_history(self, history: list[Epoch], is_last: bool = False) -> None:
        """It only repeats the checkpoint, so the run goes on if it cannot be replaced, as when Excel has it open."""
        text = io.StringIO()
        table = csv.DictWriter(text, [column.name for column in fields(Epoch)], lineterminator="\n")
        table.writeheader()
        table.writerows(map(asdict, history))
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
        file = whole if (whole := self.path / _LAST_HISTORY).exists() else self.history_file
        try:
            rows = csv.DictReader(file.read_text(encoding="utf-8").splitlines())
            cells = [{name: cell or None for name, cell in row.items()} for row in rows]
            return pydantic.TypeAdapter(list[Epoch]).validate_python(cells)
        except (OSError, ValueError) as error:
            raise PlainnetError(f"{file} is missing or damaged. Delete the run to train it again.") from error

    @first_only
    def write_result(self, result: Result) -> None:
        write_file(self.result_file, dump_record(result, indent=2).encode())

    @first_only
    def read_result(self) -> Result:
        return _read(self.result_file, Result)


def _read(path: Path, kind: type[Record]) -> Record:
    try:
        return parse_record(path.read_bytes(), kind, path)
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

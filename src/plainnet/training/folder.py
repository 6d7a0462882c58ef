"""The files of a run. Each is replaced whole, and the checkpoint alone says how far the run has got."""

import csv
import io
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import filelock
import numpy as np
import pydantic
from torch import Tensor

from plainnet.data.known import RUN_MARKER
from plainnet.errors import PlainnetError
from plainnet.files import PARTIAL_SUFFIX, check_new_or_empty, remove, scratch_folder, write_file
from plainnet.model import Model
from plainnet.model.file import MODEL_FILE, Record, dump_record, parse_record, read_safetensors, write_tensors
from plainnet.processes import first_only
from plainnet.training.history import Epoch, Partway
from plainnet.training.settings import Settings

_LOCK, _UNFINISHED = ".lock", f".*{PARTIAL_SUFFIX}"


@dataclass(frozen=True)
class _Splits:
    rows: dict[str, list[int]]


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
    def begin(self, settings: Settings, splits: dict[str, np.ndarray], or_next: bool = False) -> "RunFolder":
        """A new folder appears with all that `resume` needs. With `or_next`, a taken name gets -2, and so on."""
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

    def _write_plan(self, settings: Settings, splits: dict[str, np.ndarray]) -> None:
        write_file(self.splits_file, dump_record(_Splits({name: r.tolist() for name, r in splits.items()})).encode())
        write_file(self.settings_file, dump_record(settings, indent=2).encode())

    @first_only
    def read_settings(self) -> Settings:
        if not self.settings_file.exists():
            raise PlainnetError(f"There is no run at '{self.path}'. Give a folder that `plainnet train` made.")
        return _read(self.settings_file, Settings)

    @first_only
    def read_splits(self, images: int) -> dict[str, np.ndarray]:
        splits = {name: np.array(rows) for name, rows in _read(self.splits_file, _Splits).rows.items()}
        listed = np.concatenate([np.arange(0), *splits.values()])
        if "train" not in splits or len(splits) < 2 or len(np.intersect1d(listed, np.arange(images))) < len(listed):
            raise PlainnetError(f"{self.splits_file} is damaged: it lists an image twice, or one that is not there.")
        return splits

    @first_only
    def write_model(self, model: Model) -> None:
        model.save(self.model_file)

    @first_only
    def write_checkpoint(self, state: dict[str, Tensor], history: list[Epoch], partway: Partway) -> None:
        write_tensors(self.checkpoint_file, state, _Progress(history, partway))

    @first_only
    def read_checkpoint(self) -> tuple[dict[str, Tensor], list[Epoch], Partway] | None:
        if not self.checkpoint_file.exists():
            return None
        state, record = read_safetensors(self.checkpoint_file)
        progress = parse_record(record or "", _Progress, self.checkpoint_file)
        return state, progress.history, progress.partway

    @first_only
    def write_history(self, history: list[Epoch]) -> None:
        text = io.StringIO()
        table = csv.DictWriter(text, [column.name for column in fields(Epoch)], lineterminator="\n")
        table.writeheader()
        table.writerows(map(asdict, history))
        write_file(self.history_file, text.getvalue().encode())

    def read_history(self) -> list[Epoch]:
        try:
            rows = csv.DictReader(self.history_file.read_text(encoding="utf-8").splitlines())
            cells = [{name: cell or None for name, cell in row.items()} for row in rows]
            return pydantic.TypeAdapter(list[Epoch]).validate_python(cells)
        except (OSError, ValueError) as error:
            raise PlainnetError(
                f"{self.history_file} is missing or damaged. Delete the run to train it again."
            ) from error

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

"""The files of a run. Each is replaced whole, and the checkpoint alone says how far the run has got."""

import csv
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import filelock
import numpy as np
import pydantic
from torch import Tensor

from plainnet.data.known import RUN_MARKER
from plainnet.errors import PlainnetError
from plainnet.files import PARTIAL_SUFFIX, check_new_or_empty, write_file
from plainnet.model.file import MODEL_FILE, Record, dump_record, parse_record, read_safetensors, write_tensors
from plainnet.training.history import Epoch
from plainnet.training.settings import Settings

_LOCK = ".lock"


@dataclass(frozen=True)
class _Splits:
    rows: dict[str, list[int]]


@dataclass(frozen=True)
class _Progress:
    history: list[Epoch]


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

    @classmethod
    def first_free(cls, stem: Path) -> "RunFolder":
        """Make `stem`, or else `stem-2`, and so on."""
        for number in itertools.count(1):
            path = stem if number == 1 else stem.with_name(f"{stem.name}-{number}")
            if _make_folder(path):
                break
        return cls(path)

    def check_unused(self) -> None:
        if self.settings_file.exists():
            raise PlainnetError(f"{self.path} already holds a run. Choose another --out, or use `plainnet resume`.")
        check_new_or_empty(self.path, besides=_LOCK)

    def is_finished(self) -> bool:
        return self.result_file.exists() and self.model_file.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder if need be, and keep other commands from writing to it."""
        _make_folder(self.path)
        try:
            held = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise PlainnetError(f"Another command is training in {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise PlainnetError(f"Cannot write in {self.path}: {error.strerror}.") from error
        with held:
            yield

    def remove_partial_files(self) -> None:
        for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()

    def begin(self, settings: Settings, splits: dict[str, np.ndarray]) -> None:
        write_file(self.splits_file, dump_record(_Splits({name: r.tolist() for name, r in splits.items()})).encode())
        write_file(self.settings_file, dump_record(settings, indent=2).encode())

    def read_settings(self) -> Settings:
        if not self.settings_file.exists():
            raise PlainnetError(f"There is no run at '{self.path}'. Give a folder that `plainnet train` made.")
        return _read(self.settings_file, Settings)

    def read_splits(self, images: int) -> dict[str, np.ndarray]:
        splits = {name: np.array(rows) for name, rows in _read(self.splits_file, _Splits).rows.items()}
        listed = np.concatenate([np.arange(0), *splits.values()])
        if "train" not in splits or len(splits) < 2 or len(np.intersect1d(listed, np.arange(images))) < len(listed):
            raise PlainnetError(f"{self.splits_file} is damaged: it lists an image twice, or one that is not there.")
        return splits

    def write_checkpoint(self, state: dict[str, Tensor], history: list[Epoch]) -> None:
        write_tensors(self.checkpoint_file, state, _Progress(history))

    def read_checkpoint(self) -> tuple[dict[str, Tensor], list[Epoch]]:
        state, record = read_safetensors(self.checkpoint_file)
        return state, parse_record(record or "", _Progress, self.checkpoint_file).history

    def write_history(self, history: list[Epoch]) -> None:
        text = io.StringIO()
        table = csv.DictWriter(text, [field.name for field in fields(Epoch)], lineterminator="\n")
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

    def write_result(self, result: Result) -> None:
        write_file(self.result_file, dump_record(result, indent=2).encode())

    def read_result(self) -> Result:
        return _read(self.result_file, Result)


def _read(path: Path, kind: type[Record]) -> Record:
    try:
        return parse_record(path.read_bytes(), kind, path)
    except OSError as error:
        raise PlainnetError(f"Cannot read {path}: {error.strerror}.") from error


def _make_folder(path: Path) -> bool:
    """Whether this call made it."""
    try:
        path.mkdir(parents=True)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.exists():
            return False
        raise PlainnetError(f"Cannot make the folder {path}: {error.strerror}. Choose another --out.") from error
    return True

"""Read what `torch.save` wrote, without running any of its code. An object of any other class becomes an inert dict.

A file is a zip of one pickle and each storage's bytes. Before PyTorch 1.6 it was five pickles (a magic number, a
version, facts about the machine, the content, and the keys of its storages) and then each storage, after its count.
"""

import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from plainnet.errors import PlainnetError

_OLD = re.compile(rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9c", re.DOTALL)
_NEW = re.compile(rb"PK\x03\x04.{26}([^/]*/)data\.pkl", re.DOTALL)
_SHORTEST_TOLD = 16  # bytes
_DEEPEST = 4
_MOST_ENTRIES = 200_000
_CURE = "Save the network's state_dict() with torch.save."
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


@dataclass
class Contents:
    """By their keys in the file's nested dicts, joined with dots."""

    tensors: dict[str, Tensor]
    facts: dict[str, Any] = field(default_factory=dict)
    """All else, and the dicts themselves."""
    odd_tensors: list[str] = field(default_factory=list)
    """Sparse, quantised and the like."""


@dataclass(frozen=True)
class _View:
    """Stands for a tensor until the pickle has ended, so that the pickle never holds a real one."""

    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert(dict[Any, Any]):
    """Takes the place of any class or function. It keeps an object's attributes, and does nothing."""

    name = ""

    def __init__(self, *arguments: Any, **keywords: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *arguments: Any) -> "_Inert":
        return self

    def extend(self, items: Any) -> None: ...

    append = add = extend
    __hash__ = object.__hash__  # type: ignore[assignment]


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], dtypes: dict[str, torch.dtype | None]) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _DTYPES:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(storage[0], storage[1] + offset, shape, strides)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda view, *_: view
        return type("Inert", (_Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> Any:
        """A storage's key, and where in it this part begins."""
        if saved[0] == "module":  # an old file's record of a class
            return saved[1]
        _, kind, key, _, _, *part = saved
        self.dtypes[key] = _DTYPES[kind] if isinstance(kind, str) else None
        return key, part[0][1] if part and part[0] else 0


def read_pytorch_file(path: Path) -> Contents:
    with path.open("rb") as file:
        opening = file.read(512)
        file.seek(0)
        zipped = _NEW.match(opening)
        if not (zipped or _OLD.match(opening)) and len(opening) >= _SHORTEST_TOLD:
            raise PlainnetError(
                f"{path} is not a model file that plainnet reads. Give a safetensors file, a state dict from "
                "torch.save, or Keras's .h5."
            )
        try:
            content, storage = _read_zip(file, path) if zipped else _read_old_format(file)
            contents = Contents({})
            _flatten(content, "", storage, contents, _DEEPEST)
        except PlainnetError:
            raise
        except Exception as error:  # a damaged pickle can raise any type
            raise PlainnetError(f"{path} is cut off or damaged. Use another copy.") from error
    foreign = next((each for each in (content, *contents.facts.values()) if isinstance(each, _Inert)), None)
    if not contents.tensors and not contents.odd_tensors and foreign is not None:
        raise PlainnetError(f"{path} would have to run code ({foreign.name}) to be opened. {_CURE}")
    return contents


Storages = Callable[[str], Tensor | None]


def _unpickled(file: IO[bytes], dtypes: dict[str, torch.dtype | None]) -> Any:
    try:
        return _InertUnpickler(file, dtypes).load()
    except MemoryError as error:  # the pickles are small, so this is a wrong length in one
        raise ValueError("a length is wrong") from error


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, Storages]:
    archive = zipfile.ZipFile(file)
    members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    if "constants.pkl" in members:
        raise PlainnetError(f"{path} is a TorchScript program, which would have to run code to be opened. {_CURE}")
    if sum(each.file_size for each in members.values()) > os.fstat(file.fileno()).st_size:  # PyTorch compresses nothing
        raise ValueError("it unpacks to more than its size")
    dtypes: dict[str, torch.dtype | None] = {}

    @cache
    def storage(key: str) -> Tensor | None:
        with archive.open(member := members[f"data/{key}"]) as values:
            return _read_values(values, member.file_size, dtype) if (dtype := dtypes[key]) else None

    with archive.open(members["data.pkl"]) as pickled:
        return _unpickled(pickled, dtypes), storage


def _read_old_format(file: IO[bytes]) -> tuple[Any, Storages]:
    dtypes: dict[str, Any] = {}
    _, _, _, content, keys = (_unpickled(file, dtypes) for _ in range(5))
    storages = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        if file.tell() + size > os.fstat(file.fileno()).st_size:
            raise EOFError
        storages[key] = _read_values(file, size, dtypes[key])
    return content, storages.__getitem__


def _read_values(file: IO[bytes], size: int, dtype: torch.dtype) -> Tensor:
    values = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
    for part in values.view(torch.uint8).split(1 << 22) if size else ():
        if file.readinto(part.numpy().data) != len(part):  # type: ignore[attr-defined]
            raise EOFError
    return values


def _flatten(content: Any, prefix: str, storage: Storages, contents: Contents, depth: int) -> None:
    """An optimiser's state is not read at all, and nor is a whole module's."""
    is_skipped = not isinstance(content, Mapping) or "param_groups" in content or "_parameters" in content
    for key, value in () if is_skipped else content.items():
        name = f"{prefix}{key}" if isinstance(key, str | int) else ""
        if len(contents.facts) + len(contents.tensors) > _MOST_ENTRIES:
            raise ValueError("it has too many entries")
        if isinstance(value, _View) and (values := storage(value.key)) is not None:
            contents.tensors[name] = values.as_strided(value.shape, value.strides, value.offset)
        elif isinstance(value, _View) or (isinstance(value, _Inert) and "._rebuild_" in value.name):
            contents.odd_tensors.append(name)
        else:
            contents.facts[name] = value
            if depth:
                _flatten(value, f"{name}.", storage, contents, depth - 1)

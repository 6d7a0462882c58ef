"""Read what `torch.save` wrote before PyTorch 1.6, which later releases open only by running its code.

The file is five pickles: a magic number, a version, facts about the machine, the content, and the keys of its storages.
Each storage then follows, as a count and so many values.
"""

import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

MAGIC = re.compile(rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9c", re.DOTALL)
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
# Harmless things that checkpoints keep beside their weights. Each is read as None.
_IGNORED = re.compile(
    r"(builtins|__builtin__)\.(set|bytearray|complex)|collections\.Counter|_codecs\.encode"
    r"|torch\.(Size|device|bool|b?float\d+|u?int\d+)"
)


@dataclass(frozen=True)
class _View:
    """Stands for a tensor until the pickle has ended, so that the pickle never holds a real one."""

    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _DTYPES:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(storage[0], storage[1] + offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if _IGNORED.fullmatch(f"{module}.{name}"):
            return lambda *_: None
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")

    def persistent_load(self, saved: Any) -> tuple[str, int]:
        """A storage's key, and where in it this part begins."""
        _, kind, key, _, _, part = saved
        self.dtypes[key] = _DTYPES[kind]
        return key, 0 if part is None else part[1]


def read_legacy_file(file: IO[bytes]) -> Any:
    """Its tensors are made only where they are the values of dicts. A damaged file can raise any type."""
    dtypes: dict[str, torch.dtype] = {}
    try:
        _, _, _, content, keys = (_InertUnpickler(file, dtypes).load() for _ in range(5))
    except MemoryError as error:  # the pickles are small, so this is a wrong length in one
        raise ValueError("a length is wrong") from error
    storages = {key: _read_storage(file, dtypes[key]) for key in keys}
    restored: dict[int, dict[Any, Any]] = {}  # a dict that is held twice is restored once

    def restore(value: Any) -> Any:
        if isinstance(value, _View):
            return storages[value.key].as_strided(value.shape, value.strides, value.offset)
        if not isinstance(value, Mapping):
            return value
        if id(value) not in restored:
            restored[id(value)] = {key: restore(value[key]) for key in value}
        return restored[id(value)]

    return restore(content)


def _read_storage(file: IO[bytes], dtype: torch.dtype) -> Tensor:
    size = int.from_bytes(file.read(8), "little") * dtype.itemsize
    if file.tell() + size > os.fstat(file.fileno()).st_size:
        raise EOFError
    values = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
    file.readinto(values.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
    return values

"""Read a pickled dict of lists and integer arrays without running any of its code, not even NumPy's."""

import io
import pickle
import re
from typing import Any

import numpy as np


class _Recorded:
    """Stands in for a NumPy object, and only notes how the pickle would have built it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _integers(content: bytes, dtype: _Recorded, shape: tuple[int, ...] = (), order: str = "C") -> np.ndarray:
    code = _text(dtype.state[1]) + _text(dtype.arguments[0])
    if not re.fullmatch(r"[<>|=][iu][1248]", code):
        raise ValueError("an array does not hold integers")
    return np.frombuffer(content, code).reshape(shape, order=order)  # type: ignore[call-overload]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, encoding: str.encode(text, "latin1")
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return type(name, (_Recorded,), {})
        if module.partition(".")[0] == "numpy" and name == "_frombuffer":
            return lambda *arguments: _Recorded(*arguments)
        if module.partition(".")[0] == "numpy" and name == "scalar":
            return lambda dtype, content: int(_integers(content, dtype))
        raise ValueError(f"it asks to run {module}.{name}")


def _restore(value: Any) -> Any:
    if not isinstance(value, _Recorded):
        return value
    if value.state is None:
        return _integers(*value.arguments)
    _, shape, dtype, is_fortran, content = value.state
    return _integers(content, dtype, shape, "F" if is_fortran else "C")


def read_pickle(content: bytes) -> dict[str, Any]:
    """Raises ValueError for anything else."""
    try:
        entries = _InertUnpickler(io.BytesIO(content), encoding="bytes").load()
        return {_text(key): _restore(value) for key, value in entries.items()}
    except Exception as error:  # a damaged pickle can raise any type
        raise ValueError(str(error) or type(error).__name__) from error

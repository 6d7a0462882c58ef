"""Compile kernels with Numba, once, and keep them in the cache folder."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from plainnet.cache import cache_folder, mark_used
from plainnet.engine.cpu.simd import Floats, floats_type
from plainnet.engine.cpu.target import FEATURES
from plainnet.terminal import off_the_clock

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that only kernels call. It becomes part of them, so fresh and cached kernels are the same code."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def numba_type(annotation: Any) -> Any:
    """The machine type of `int`, `Floats`, a tuple of `int` or a NamedTuple of those. Every leaf takes eight bytes."""
    if annotation is int:
        return types.int64
    if annotation is Floats:
        return floats_type
    if get_origin(annotation) is tuple:
        return types.UniTuple(types.int64, len(get_args(annotation)))
    return types.BaseTuple.from_types([numba_type(field) for field in get_type_hints(annotation).values()], annotation)


class Kernel:
    """A C-callable function. It is read from the cache, or else compiled, when it is first needed."""

    def __init__(self, function: Callable[..., None], signature: Any) -> None:
        self.function = function
        self.signature = signature

    @cached_property
    def code(self) -> Any:
        with global_compiler_lock, off_the_clock():  # Numba's cache folder is one setting for all threads
            folder = _kernel_folder()
            kept = list(folder.glob(f"*/*.{self.function.__name__}-*")) if folder else []
            if not kept:
                _announce(folder)
            try:
                return self._compile(folder)
            except Exception:  # a power cut can leave the cache's files short, and a full disk can refuse them
                for file in kept:
                    with suppress(OSError):
                        file.unlink()
                return self._compile(None)

    def _compile(self, folder: Path | None) -> Any:
        users_folder = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            return numba.cfunc(self.signature, cache=folder is not None, **_OPTIONS)(self.function)
        finally:
            numba.config.CACHE_DIR = users_folder


def kernel(job_type: type) -> Callable[[Callable[..., None]], Kernel]:
    """For `function(jobs, task, scratch)`, which does one task of `jobs[0]` for `threads.run`."""
    signature = types.void(types.CPointer(numba_type(job_type)), types.int64, floats_type)
    return lambda function: Kernel(function, signature)


@cache
def _announce(folder: Path | None) -> None:
    advice = "Each is compiled only once" if folder else "To keep them, set PLAINNET_CACHE to a writable folder"
    logging.getLogger("plainnet").warning("Compiling CPU kernels for this processor. %s.", advice)


@cache
def _kernel_folder() -> Path | None:
    """A folder named after all of the kernels' source, because Numba notices edits to a function's own file only."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    build = (__file__, sys.version, numba.__version__, numba.config.CPU_NAME, FEATURES)
    digest = hashlib.sha256(sources + repr(build).encode()).hexdigest()[:16]
    folder = Path(numba.config.CACHE_DIR or cache_folder()) / "kernels" / digest
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    mark_used(folder)
    return folder if os.access(folder, os.W_OK) else None

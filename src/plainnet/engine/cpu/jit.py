"""Compile kernels with Numba, once, and keep them in the cache folder."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numba
from numba import types

from plainnet.cache import cache_folder
from plainnet.engine.cpu.simd import floats_type
from plainnet.engine.cpu.target import FEATURES

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate


def helper(function: Function) -> Function:
    """A function that only kernels call. It becomes part of them, so fresh and cached kernels are the same code."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def numba_type(annotation: Any) -> Any:
    """The machine type of `int`, `Floats`, a tuple of `int` or a NamedTuple of those. Every leaf takes eight bytes."""
    if annotation is int:
        return types.int64
    if annotation is Any:
        return floats_type
    if get_origin(annotation) is tuple:
        return types.UniTuple(types.int64, len(get_args(annotation)))
    return types.BaseTuple.from_types([numba_type(field) for field in get_type_hints(annotation).values()], annotation)


def kernel(job_type: type) -> Callable[[Callable[..., None]], Any]:
    """Compile `function(jobs, task, scratch)`, which does one task of `jobs[0]`, for `threads.run`."""
    signature = types.void(types.CPointer(numba_type(job_type)), types.int64, floats_type)
    return lambda function: compile_function(function, signature)


def compile_function(function: Callable[..., None], signature: Any) -> Any:
    """A C-callable function, from the cache if it is there."""
    folder, users_folder = _kernel_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        return numba.cfunc(signature, cache=folder is not None, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = users_folder


@cache
def _kernel_folder() -> Path | None:
    """A folder named after all of the kernels' source, because Numba notices edits to a function's own file only."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    build = (__file__, sys.version, numba.__version__, numba.config.CPU_NAME, FEATURES)
    digest = hashlib.sha256(sources + repr(build).encode()).hexdigest()[:16]
    folder = Path(numba.config.CACHE_DIR or cache_folder()) / "kernels" / digest
    log = logging.getLogger("plainnet")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        log.warning("Compiling the CPU kernels. To do so only once, set PLAINNET_CACHE to a writable folder.")
        return None
    if not any(folder.iterdir()):
        log.warning("Compiling the CPU kernels for this processor. This happens once.")
    return folder

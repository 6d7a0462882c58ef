"""Compile kernels with Numba, once, and keep them in the cache folder.

Numba compiles a helper again inside everything that calls it. So large pieces are kernels of their own, which others
call by address, and those that depend on a scheme or a precision are compiled only for the ones in use.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from plainnet.cache import holding, mark_used
from plainnet.kernels.head_start import source_folder
from plainnet.kernels.simd import Floats, floats_type
from plainnet.kernels.target import FEATURES
from plainnet.terminal import off_the_clock

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate
_SCALARS = {int: types.int64, float: types.float64, Floats: floats_type}


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that only kernels call. It becomes part of them, so fresh and cached kernels are the same code."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def numba_type(annotation: Any) -> Any:
    """The machine type of a scalar, a tuple of `int` or a NamedTuple of those. Every leaf takes eight bytes."""
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if get_origin(annotation) is tuple:
        return types.UniTuple(types.int64, len(get_args(annotation)))
    return types.BaseTuple.from_types([numba_type(field) for field in get_type_hints(annotation).values()], annotation)


class Kernel:
    """A C-callable function. It is read from the cache, or else compiled, when it is first needed."""

    def __init__(self, function: Callable[..., None], signature: Any) -> None:
        self.function = function
        self.signature = signature
        self.name = function.__qualname__

    @cached_property
    def address(self) -> int:
        return self.code.address

    @cached_property
    def code(self) -> Any:
        with global_compiler_lock, off_the_clock():  # Numba's cache folder is one setting for all threads
            folder = _kernel_folder()
            if not (is_kept := any(self._files(folder, "nbc"))):
                _announce(folder)
            with nullcontext() if is_kept or folder is None else holding(folder / self.name):
                try:
                    return self._compile(folder)
                except Exception:  # a power cut can leave the cache's files short, and a full disk can refuse them
                    for file in self._files(folder, "nb?"):
                        with suppress(OSError):
                            file.unlink()
                    return self._compile(None)

    def keep(self) -> None:
        """Compile it into the cache, unless it is there or another process is at it."""
        if (folder := _kernel_folder()) and not self._files(folder, "nbc"):
            with holding(folder / self.name, wait=False) as is_free:
                if is_free:
                    self._compile(folder)

    def _files(self, folder: Path | None, suffix: str) -> list[Path]:
        return list(folder.glob(f"*/*.{self.name}-*.{suffix}")) if folder else []

    def _compile(self, folder: Path | None) -> Any:
        users_folder = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            return numba.cfunc(self.signature, cache=folder is not None, **_OPTIONS)(self.function)
        finally:
            numba.config.CACHE_DIR = users_folder


def kernel(job_type: type) -> Callable[[Callable[..., None]], Kernel]:
    """For `function(jobs, task, scratch)`, which does one task of `jobs[0]`."""
    signature = types.void(types.CPointer(numba_type(job_type)), types.int64, floats_type)
    return lambda function: Kernel(function, signature)


def specialised(job_type: type) -> Callable[[Callable[..., Callable[..., None]]], Callable[..., Kernel]]:
    """For `make(*constants)`, which returns a kernel's function with those whole numbers built in."""

    def decorate(make: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
        @cache
        def kernel_for(*constants: int) -> Kernel:
            numbers = [int(constant) for constant in constants]
            function = make(*numbers)
            function.__qualname__ = "_".join([make.__name__, *map(str, numbers)])  # which names its files
            return kernel(job_type)(function)

        return kernel_for

    return decorate


@cache
def _announce(folder: Path | None) -> None:
    advice = "Each is compiled only once" if folder else "To keep them, set PLAINNET_CACHE to a writable folder"
    logging.getLogger("plainnet").warning("Compiling CPU kernels for this processor. %s.", advice)


@cache
def _kernel_folder() -> Path | None:
    """Machines that share a cache each have a folder of their own."""
    build = (numba.__version__, numba.config.CPU_NAME, FEATURES)
    folder = source_folder() / hashlib.sha256(repr(build).encode()).hexdigest()[:8]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    mark_used(folder.parent)
    return folder if os.access(folder, os.W_OK) else None

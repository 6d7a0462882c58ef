"""Spread work on images over threads. Processes would need a guarded script, and a copy of the data each."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from typing import Any

import torch

_ITEMS_PER_THREAD = 16
_SHORTEST_SHARED_SECONDS = 5e-4  # quicker items are mostly Python, and threads only queue for the interpreter
_lock = threading.Lock()
_entered: dict[tuple[Any, ...], tuple[int, ExitStack]] = {}


def in_parallel[Item, Outcome](
    function: Callable[[Item], Outcome], items: Sequence[Item], threads: int = 0
) -> Iterator[Outcome]:
    """`map`, in order. Only a few outcomes are held at once, and no thread runs while the caller does."""
    threads = threads or torch.get_num_threads()
    window = threads * _ITEMS_PER_THREAD
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), window):
            started = time.perf_counter()
            first = function(items[start])
            rest = items[start + 1 : start + window]
            is_slow = threads > 1 and time.perf_counter() - started > _SHORTEST_SHARED_SECONDS
            yield from [first, *(pool.map if is_slow else map)(function, rest)]


def one_ahead[Item, Outcome](function: Callable[[Item], Outcome], items: Sequence[Item]) -> Iterator[Outcome]:
    """`map`, with the next outcome made in the background while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        made = (pool.submit(copy_context().run, function, item) for item in items)
        current = next(made, None)
        while current is not None:
            following = next(made, None)
            yield current.result()
            current = following


@contextmanager
def shared(change: Callable[..., AbstractContextManager[Any]], *arguments: Any) -> Iterator[None]:
    """Enter `change(*arguments)` for the first thread that comes, and leave it after the last.

    If each thread saved and restored shared state by itself, one could save what another had set, and keep it for ever.
    """
    key = change, *map(id, arguments)
    with _lock:
        users, undo = _entered.get(key) or (0, ExitStack())
        if not users:
            undo.enter_context(change(*arguments))
        _entered[key] = users + 1, undo
    try:
        yield
    finally:
        with _lock:
            users, undo = _entered.pop(key)
            if users > 1:
                _entered[key] = users - 1, undo
            else:
                undo.close()

"""Progress on stderr: a live bar on a terminal, plain lines anywhere else."""

import os
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

_SECONDS_BETWEEN_PLAIN_LINES = 30
_quiet = ContextVar("quiet", default=False)
_muted = ContextVar("muted", default=False)
_uncounted_seconds = 0.0


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that a name cannot drive the terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text))


def print_if_open(line: str, stream: TextIO | None) -> None:
    """For work that goes on when its terminal has gone, or the reader of its pipe."""
    if stream is None:
        return
    try:
        print(line, file=stream, flush=True)
    except OSError:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())  # or the flush at exit would fail too


def say(message: str) -> None:
    if not is_quiet():
        print_if_open(printable(message), sys.stderr)


def is_quiet() -> bool:
    return _quiet.get() or _muted.get()


def warn(message: str) -> None:
    """For what the user must hear even in a quiet run."""
    if not _muted.get():
        print_if_open(printable(f"Warning: {message}"), sys.stderr)


def abridged(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def so_many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def silenced(quiet: bool) -> AbstractContextManager[None]:
    return _switched_on(_quiet, quiet)


def muted(mute: bool) -> AbstractContextManager[None]:
    """Without even the warnings, where another process gives them."""
    return _switched_on(_muted, mute)


@contextmanager
def _switched_on(switch: ContextVar[bool], on: bool) -> Iterator[None]:
    token = switch.set(on or switch.get())
    try:
        yield
    finally:
        switch.reset(token)


def clock() -> float:
    """Seconds for judging the time left. It stands still during work that is done only once, such as compiling."""
    return time.perf_counter() - _uncounted_seconds


@contextmanager
def off_the_clock() -> Iterator[None]:
    global _uncounted_seconds
    stopped = clock()
    try:
        yield
    finally:
        _uncounted_seconds = time.perf_counter() - stopped


def file_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(amount)`."""
    if is_quiet() or sys.stderr is None or not sys.stderr.isatty():
        yield _PlainProgress(label, total, done).advance
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn(), "left")
    bar = bars.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2, get_time=clock)
    bar.start()
    try:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)
    finally:
        with suppress(OSError):  # the terminal may have gone
            bar.stop()


def counted[Item](items: Iterable[Item], advance: Callable[[int], None]) -> Iterator[Item]:
    for item in items:
        yield item
        advance(1)


class _PlainProgress:
    def __init__(self, label: str, total: int, done: int) -> None:
        self.label = label
        self.total = total
        self.done = done
        self.done_before = done
        self.started = self.last_line = clock()

    def advance(self, amount: int) -> None:
        self.done += amount
        now = clock()
        if now - self.last_line >= _SECONDS_BETWEEN_PLAIN_LINES and self.done_before < self.done < self.total:
            left = (now - self.started) * (self.total - self.done) / (self.done - self.done_before)
            say(f"{self.label}: {self.done / self.total:.0%}, {duration(left)} left")
            self.last_line = now

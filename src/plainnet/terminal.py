"""Progress on stderr: a live bar on a terminal, plain lines anywhere else."""

import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
_SECONDS_BETWEEN_PLAIN_LINES = 30
_quiet = ContextVar("quiet", default=False)
_muted = ContextVar("muted", default=False)


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that a name cannot drive the terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text))


def say(message: str) -> None:
    if not is_quiet():
        print(printable(message), file=sys.stderr, flush=True)


def is_quiet() -> bool:
    return _quiet.get() or _muted.get()


def warn(message: str) -> None:
    """For what the user must hear even in a quiet run."""
    if not _muted.get():
        print(printable(f"Warning: {message}"), file=sys.stderr, flush=True)


def abridged(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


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


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(amount)`."""
    if is_quiet() or not sys.stderr.isatty():
        yield _PlainProgress(label, total, done).advance
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn(), "left")
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)


def counted(items: Iterable[Item], advance: Callable[[int], None]) -> Iterator[Item]:
    for item in items:
        yield item
        advance(1)


class _PlainProgress:
    def __init__(self, label: str, total: int, done: int) -> None:
        self.label, self.total, self.done, self.done_before = label, total, done, done
        self.started = self.last_line = time.monotonic()

    def advance(self, amount: int) -> None:
        self.done += amount
        now = time.monotonic()
        if now - self.last_line >= _SECONDS_BETWEEN_PLAIN_LINES and self.done_before < self.done < self.total:
            left = (now - self.started) * (self.total - self.done) / (self.done - self.done_before)
            say(f"{self.label}: {self.done / self.total:.0%}, {duration(left)} left")
            self.last_line = now

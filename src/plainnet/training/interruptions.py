"""Let Ctrl-C, SIGTERM and a closed terminal wait for a moment at which the run can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

import torch

from plainnet import processes
from plainnet.errors import WriteError
from plainnet.files import shell_word
from plainnet.terminal import say

_SECONDS_BETWEEN_SAVES = 300
_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_USUAL_HANDLERS = {signal.SIGINT: signal.default_int_handler, **dict.fromkeys(_ENDINGS, signal.SIG_DFL)}


class Interruptions:
    def __init__(self) -> None:
        self.pending = 0
        self._may_wait = False

    @contextmanager
    def caught(self, run: Path) -> Iterator[None]:
        """A signal that the caller's program handles or ignores is left to it. A stop says how `run` goes on."""
        with ExitStack() as undo:
            for number, usual in _USUAL_HANDLERS.items():
                if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is usual:
                    undo.callback(signal.signal, number, signal.signal(number, self._receive))
            try:
                yield
            except (KeyboardInterrupt, SystemExit, WriteError):
                word = shell_word(run)
                say(
                    "Stopped. To go on"
                    + (f": plainnet resume {word}" if word else ", give `plainnet resume` its folder.")
                )
                raise

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """The first signal is only noted in `pending`. A second one does not wait."""
        self._may_wait = True
        try:
            yield
        finally:
            self._may_wait = False
        if self.pending:
            self.stop()

    def poll(self, saved_at: float) -> tuple[bool, bool]:
        """Whether a signal has come, and whether a few minutes have passed. All processes get the same answer."""
        reasons = [self.pending, time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES]
        must_stop, is_due = processes.all_reduce(torch.tensor(reasons)).tolist()
        return bool(must_stop), bool(is_due)

    def stop(self) -> NoReturn:
        raise KeyboardInterrupt if self.pending == signal.SIGINT else SystemExit(128 + self.pending)

    def _receive(self, number: int, frame: object) -> None:
        is_patient = not self.pending or number == getattr(signal, "SIGHUP", None)  # a closing terminal sends it twice
        self.pending = number
        if not (self._may_wait and is_patient):
            self.stop()

"""The `plainnet` command: arguments and terminal output. Each command imports what it needs when it runs."""

import atexit
import gc
import io
import os
import sys
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout

from plainnet.cli.commands import app
from plainnet.errors import PlainnetError
from plainnet.files import wildcard_matches
from plainnet.kernels.head_start import compiling_ahead
from plainnet.terminal import print_if_open, printable

_SHARED_COMMANDS = ("train", "resume", "evaluate", "predict", "features")
_WORK_OF_COMMANDS = {
    **dict.fromkeys(("train", "resume", "compare"), "training"),
    **dict.fromkeys(("predict", "evaluate", "features", "explain", "similar", "distance"), "inference"),
}
_SECONDS_FOR_THE_FIRST_TO_SPEAK = 3


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the console cannot show is no error
    has_company = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") != "1"
    try:
        _run_together() if has_company else _run_alone()
    except (PlainnetError, OSError, MemoryError) as error:
        if has_company and os.environ.get("RANK") != "0":  # if the first has the same error, torchrun ends this one
            time.sleep(_SECONDS_FOR_THE_FIRST_TO_SPEAK)
        message = "The machine ran out of memory. Close other programs, or give it less data."
        print_if_open(f"Error: {message if isinstance(error, MemoryError) else printable(error)}", sys.stderr)
        sys.exit(2)


def _run_alone() -> None:
    # Searching all of PyTorch's objects for garbage, while it loads and again at exit, is a third of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_skip_last_collection)
    arguments = _arguments()
    with _compiling_for(arguments):
        app(arguments, prog_name="plainnet")


def _compiling_for(arguments: list[str]) -> AbstractContextManager[None]:
    is_asked_for_help = not {"-h", "--help"}.isdisjoint(arguments)
    work = None if len(arguments) < 2 or is_asked_for_help else _WORK_OF_COMMANDS.get(arguments[0])
    return nullcontext() if work is None else compiling_ahead(work)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would list its uncollected objects as leaks
        gc.freeze()


def _arguments() -> list[str]:
    """Windows's shells leave wildcards to the program. Typer would also read `~`, `%` and `[1]` in plain names."""
    if sys.platform != "win32":
        return sys.argv[1:]
    return [name for word in sys.argv[1:] for name in wildcard_matches(word) or [word]]


def _run_together() -> None:
    from plainnet import processes

    if not sys.argv[1:] or sys.argv[1] not in _SHARED_COMMANDS:
        raise PlainnetError(f"Only these commands run in several processes: {', '.join(_SHARED_COMMANDS)}.")
    with processes.joined(), ExitStack() as hidden:
        if processes.world().rank:
            hidden.enter_context(redirect_stdout(hidden.enter_context(open(os.devnull, "w", encoding="utf-8"))))  # noqa: PTH123
        try:
            app(_arguments(), prog_name="plainnet")
        except SystemExit as ending:  # which is also how Typer returns
            if ending.code:
                raise

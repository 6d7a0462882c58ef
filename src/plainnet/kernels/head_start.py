"""Compile in other processes while a command imports PyTorch and checks its files. It needs no Numba itself."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from plainnet.cache import cache_folder

_MOST_PROCESSES = 4  # each spends a second on loading Numba, and takes 200 MB


def source_folder() -> Path:
    """A folder named after all of the kernels' source, because Numba notices edits to a function's own file only."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(sources + repr((__file__, sys.version)).encode()).hexdigest()[:16]
    return Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder()) / "kernels" / digest


def done_marker(work: str) -> Path:
    return source_folder() / f"{work}.done"


@contextmanager
def compiling_ahead(work: str) -> Iterator[None]:
    """`work` is a key of `usual.WORK`. The command itself compiles what it needs and no one has begun."""
    with ExitStack() as running:
        with suppress(OSError):
            if not (marker := done_marker(work)).exists():
                import joblib

                marker.parent.mkdir(parents=True, exist_ok=True)
                command = [sys.executable, "-P", "-m", "plainnet.kernels.usual", work]
                for _ in range(min(joblib.cpu_count() - 1, _MOST_PROCESSES)):
                    nowhere = subprocess.DEVNULL
                    process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
                    running.enter_context(process)
                    running.callback(process.kill)
        yield

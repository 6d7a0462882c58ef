"""Users' paths, and files that are written whole or not at all."""

import glob
import os
import re
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from plainnet.errors import PlainnetError, WriteError

PARTIAL_SUFFIX = ".partial"
_WAITS_FOR_A_READER = (0.05, 0.2, 0.5, 1)  # seconds


def user_path(path: str | os.PathLike[str]) -> Path:
    """`~/` is the home folder, and a name such as `~copy.png` is only a name."""
    text = os.fspath(path)
    if not isinstance(text, str) or "\0" in text:
        raise PlainnetError(f"{text!r} is not a path.")
    may_be_home = text.startswith("~") and (text == "~" or len(Path(text).parts) > 1)
    home = os.path.expanduser(text) if may_be_home else text  # noqa: PTH111  # Path's raises for an unknown user
    return Path(text if home != text and os.path.lexists(text) and not os.path.lexists(home) else home)


def wildcard_matches(pattern: str) -> list[str]:
    """Only `*` and `?` are wild, since no name on Windows holds them."""
    is_wild = "*" in pattern or "?" in pattern
    return sorted(glob.glob(pattern.replace("[", "[[]"))) if is_wild else []  # noqa: PTH207  # Path's takes no root


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """For libraries that take no other. Only Linux has names that are not, and it also names each open file."""
    if sys.platform != "linux" or not re.search("[\udc80-\udcff]", str(path)):
        yield str(path)
        return
    with path.open("rb") as file:
        yield f"/proc/self/fd/{file.fileno()}"


def shell_word(path: Path) -> str | None:
    """The path as one argument of a command. None where cmd and PowerShell would not read any spelling alike."""
    text = os.path.join(os.curdir, path) if str(path).startswith(("-", "~")) else str(path)  # noqa: PTH118
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.search(r'[%$`!"\u201c-\u201e]', text):
        return None
    return text if re.fullmatch(r"[\w\\:.-]+", text) else f'"{text}"'


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder that goes afterwards, unless it has been renamed."""
    (folder := parent / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. It takes the place of `path` once it is complete and on the disk."""
    try:
        with scratch_folder(path.parent) as folder:  # which also catches any temporary file of the writer's own
            (partial := folder / path.name).touch()
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            _rename(partial, path)
    except OSError as error:
        raise WriteError(path, error.strerror or str(error)) from error


def _rename(partial: Path, path: Path) -> None:
    """Windows refuses while anything has either file open, as a virus scanner does for a moment."""
    for seconds in _WAITS_FOR_A_READER if sys.platform == "win32" else ():
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(seconds)
    partial.replace(path)


def remove(path: Path) -> None:
    """A file, or a folder with all that it holds."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def check_new_or_empty(folder: Path, besides: Sequence[str] = ()) -> None:
    """Files that match a pattern in `besides` do not count."""
    if os.path.lexists(folder) and not (
        folder.is_dir() and all(any(map(file.match, besides)) for file in folder.iterdir())
    ):
        raise PlainnetError(f"{folder} already exists and is not an empty folder. Choose another --out.")

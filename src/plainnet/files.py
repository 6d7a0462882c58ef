"""Write files whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from plainnet.errors import PlainnetError, WriteError

PARTIAL_SUFFIX = ".partial"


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
            partial.replace(path)
    except OSError as error:
        raise WriteError(path, error.strerror or str(error)) from error


def remove(path: Path) -> None:
    """A file, or a folder with all that it holds."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def output_path(path: str | os.PathLike[str], suffix: str, flag: str) -> Path:
    """Checked before the work starts. The suffix keeps a slip from replacing a file of another kind."""
    path = Path(path).expanduser()
    if path.suffix.lower() != suffix:
        raise PlainnetError(f"{flag} must end in {suffix}, and {path} does not.")
    if not path.parent.is_dir():
        raise PlainnetError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    return path


def check_new_or_empty(folder: Path, besides: Sequence[str] = ()) -> None:
    """Files that match a pattern in `besides` do not count."""
    if folder.exists() and not (folder.is_dir() and all(any(map(file.match, besides)) for file in folder.iterdir())):
        raise PlainnetError(f"{folder} already exists and is not an empty folder. Choose another --out.")

"""The files that a user asks for by name. One is replaced only if plainnet made it."""

import hashlib
import io
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from plainnet.cache import SOURCE_FILE, cache_folder
from plainnet.errors import PlainnetError
from plainnet.files import user_path

if TYPE_CHECKING:
    from PIL import Image

MAKER = "plainnet"
# How each kind of plainnet's files begins.
_OPENINGS = {
    ".csv": rb"path,label,probability,label_2,probability_2\b|path,label,predicted,correct,probability,label_prob"
    rb"|a,b,distance\r?\n|setting,value,top1,deviation,difference,margin,verdict,",
    ".html": rb'<!doctype html>.*<meta name="generator" content="plainnet">',
    ".onnx": rb"\x08.\x12\x08plainnet",
    ".png": rb"\x89PNG.*tEXtSoftware\0plainnet",
    ".safetensors": rb'.{8}\{"__metadata__":\{"plainnet":"\{\\"format_version\\": \d+, \\"architecture\\"',
}
_OPENING_BYTES = 512


def output_path(path: str | os.PathLike[str], suffix: str, flag: str) -> Path:
    """Checked before the work starts."""
    path = user_path(path)
    if path.suffix.lower() != suffix:
        raise PlainnetError(f"{flag} must end in {suffix}, and {path} does not.")
    if not path.parent.is_dir():
        raise PlainnetError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    check_replaceable(path, suffix)
    return path


def check_replaceable(path: Path, kind: str) -> None:
    """`kind` is the usual suffix of what is to be written."""
    try:
        is_free = not path.exists() or (path.is_file() and (path.stat().st_size == 0 or is_ours(path, kind)))
    except OSError as error:
        raise PlainnetError(f"Cannot write {path}: {error.strerror}.") from error
    if not is_free:
        raise PlainnetError(
            f"{path} is already there, and is not as plainnet wrote it, so it is not replaced. "
            "Choose another name, or delete it."
        )


def is_ours(path: Path, kind: str) -> bool:
    """Whether plainnet wrote it, and no one has edited it since."""
    with suppress(OSError):
        return (_record_of(path) / "sha256").read_bytes() == _digest(path)
    with path.open("rb") as file:
        return re.match(_OPENINGS[kind], file.read(_OPENING_BYTES), re.DOTALL) is not None


def as_png(picture: "Image.Image") -> bytes:
    """Marked as ours, so that it may be replaced, and is never taken for data."""
    from PIL import PngImagePlugin

    (notes := PngImagePlugin.PngInfo()).add_text("Software", MAKER)
    picture.save(content := io.BytesIO(), "PNG", pnginfo=notes)
    return content.getvalue()


def remember_table(path: Path) -> None:
    """Predictions that someone has corrected are their labels, though the table still begins as ours do."""
    record = _record_of(path)
    with suppress(OSError):
        record.mkdir(parents=True, exist_ok=True)
        (record / SOURCE_FILE).write_bytes(os.fsencode(path.absolute()))
        (record / "sha256").write_bytes(_digest(path))


def _record_of(path: Path) -> Path:
    place = os.fsencode(os.path.normcase(os.path.realpath(path)))
    return cache_folder() / "tables" / hashlib.sha256(place).hexdigest()[:16]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()

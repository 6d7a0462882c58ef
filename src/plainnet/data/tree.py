"""The files of a folder or an archive, behind one interface. Archives are read in memory and never unpacked."""

import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from plainnet.data.images import Encoded
from plainnet.errors import PlainnetError

File = Path | Encoded
Tree = dict[tuple[str, ...], File]
"""Files by the parts of their relative path, in sorted order."""

LARGEST_UNPACKED = 4 << 30
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_TAR_MARK = slice(257, 262)
_TAR_NAME = re.compile(r"\.(tar\.\w+|t[gbx]z2?)$", re.IGNORECASE)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def read_tree(path: Path) -> Tree:
    if path.is_dir():
        depth = len(path.parts)
        return {file.parts[depth:]: file for file in walk(path)}
    if path.suffix.lower() == ".parquet":
        return {(path.name,): path}
    return dict(sorted(_read_archive(path).items()))


def content_of(file: File) -> bytes:
    return file.read_bytes() if isinstance(file, Path) else file.content


def stamp_of(file: Path) -> str:
    """Changes when the file does."""
    status = file.stat()
    return ascii((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every visible file below `folder`, in order. Links are followed unless they lead back up."""
    if (real := folder.resolve()) in ancestors:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_clutter(entry.name):
            continue
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110  # broken or a loop: named when it is read
            yield folder / entry.name
        elif entry.is_dir():
            yield from walk(folder / entry.name, ancestors | {real})
        elif entry.is_file():
            yield folder / entry.name


def check_unpacked_size(name: object, size: int) -> None:
    if size > LARGEST_UNPACKED:
        raise PlainnetError(f"{name} unpacks to more than {LARGEST_UNPACKED >> 30} GiB. Unpack it and give the folder.")


def _read_archive(path: Path) -> Tree:
    with path.open("rb") as file:
        opening = file.read(tarfile.BLOCKSIZE)
    if not opening:
        raise PlainnetError(f"{path} is damaged: it is empty. Get a fresh copy.")
    is_zip = path.suffix.lower() == ".zip" and (opening.startswith(b"PK") or zipfile.is_zipfile(path))
    begins_as_tar = opening[_TAR_MARK] == b"ustar" or (opening.startswith(_COMPRESSED) and _TAR_NAME.search(path.name))
    if not (is_zip or begins_as_tar or _opens_as_tar(path)):
        raise PlainnetError(
            f"{path} is not a zip or tar archive, a parquet file or a CSV table. Give one of those, or a folder. "
            "Unpack any other archive first."
        )
    read = _zip_members if is_zip else _tar_members
    try:
        members = {PurePosixPath(name): content for name, content in read(path)}
    except RuntimeError as error:  # which is how zipfile refuses a password, or a method such as Windows's Deflate64
        reason = "needs a password" if "password" in str(error) else "is compressed in a way that Python cannot read"
        raise PlainnetError(f"{path} {reason}. Unpack it and give the folder.") from error
    except (*DECOMPRESSION_ERRORS, tarfile.TarError, zipfile.BadZipFile, UnicodeDecodeError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise PlainnetError(f"{path} is damaged ({reason}). Get a fresh copy.") from error
    return {
        name.parts: Encoded(f"{path}/{name}", content)
        for name, content in members.items()
        if not any(map(_is_clutter, name.parts))
    }


def _opens_as_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except DECOMPRESSION_ERRORS:
        return False


def _zip_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        check_unpacked_size(path, sum(member.file_size for member in members))
        for member in members:
            yield member.filename.replace("\\", "/"), archive.read(member)


def _tar_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(path) as archive:
        size = 0
        for member in archive:
            if member.isfile() or member.islnk():
                size += archive.getmember(member.linkname).size if member.islnk() else member.size
                check_unpacked_size(path, size)
                yield member.name, archive.extractfile(member).read()  # type: ignore[union-attr]
        # tarfile takes a cut or a damaged header for the end, and stops short of the compressor's checksum.
        archive.fileobj.seek(archive.offset)
        ending = archive.fileobj.read(1 << 24)
        if len(ending) < tarfile.BLOCKSIZE or any(ending[: tarfile.BLOCKSIZE]):
            raise tarfile.ReadError("it ends early")

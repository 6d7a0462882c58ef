"""The files of a folder or an archive, behind one interface. Archives are read in memory and never unpacked."""

import lzma
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from plainnet.data.images import Encoded
from plainnet.errors import PlainnetError
from plainnet.files import PARTIAL_SUFFIX

File = Path | Encoded
Tree = dict[tuple[str, ...], File]
"""Files by the parts of their relative path, in sorted order."""

LARGEST_UNPACKED = 4 << 30
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_TAR_MARK = slice(257, 262)
_TAR_NAME = re.compile(r"\.(tar\.\w+|t[gbx]z2?)$", re.IGNORECASE)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_LONGEST_CHAIN = 8  # of links
_MOST_LINKED_FILES = 2_000_000
_TOOLS_FOLDER = re.compile(
    r"\.(\.?$|_|git|ipynb|cache|venv|idea|vscode|dvc|svn|trash|thumb|spotlight|fsevents|.*partial)", re.IGNORECASE
)
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def read_tree(path: Path, hidden: list[str] | None = None) -> Tree:
    """`hidden` gets the folders that are passed over, unless they are some tool's."""
    hidden = [] if hidden is None else hidden
    if path.is_dir():
        return dict(_walk(path, (), frozenset(), hidden))
    return dict(sorted(_read_archive(path, hidden).items()))


def content_of(file: File) -> bytes:
    return file.read_bytes() if isinstance(file, Path) else file.content


def stamp_of(file: Path) -> str:
    """Changes when the file does."""
    status = file.stat()
    return ascii((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _is_clutter(name: str) -> bool:
    return (name.startswith(".") and not name[1:2].isdigit()) or name.endswith(PARTIAL_SUFFIX) or name in _CLUTTER


def _may_be_the_users(name: str) -> bool:
    return _is_clutter(name) and name not in _CLUTTER and not _TOOLS_FOLDER.match(name)


def walk(folder: Path) -> Iterator[Path]:
    """Every visible file below `folder`, in order. Links are followed unless they lead back up."""
    return (file for _, file in _walk(folder, (), frozenset(), []))


def _walk(
    folder: Path, parts: tuple[str, ...], ancestors: frozenset[Path], hidden: list[str]
) -> Iterator[tuple[tuple[str, ...], Path]]:
    if (real := folder.resolve()) in ancestors:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_clutter(entry.name):
            hidden += [entry.path] if _may_be_the_users(entry.name) and entry.is_dir() else []
        elif entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110  # broken or a loop: named when it is read
            yield (*parts, entry.name), Path(entry.path)
        elif entry.is_dir():
            yield from _walk(folder / entry.name, (*parts, entry.name), ancestors | {real}, hidden)
        elif entry.is_file():
            yield (*parts, entry.name), Path(entry.path)


def check_unpacked_size(name: object, size: int) -> None:
    if size > LARGEST_UNPACKED:
        raise PlainnetError(f"{name} unpacks to more than {LARGEST_UNPACKED >> 30} GiB. Unpack it and give the folder.")


def _read_archive(path: Path, hidden: list[str]) -> Tree:
    with path.open("rb") as file:
        opening = file.read(tarfile.BLOCKSIZE)
    if not opening:
        raise PlainnetError(f"{path} is damaged: it is empty. Get a fresh copy.")
    is_zip = path.suffix.lower() == ".zip" and (opening.startswith(b"PK") or zipfile.is_zipfile(path))
    begins_as_tar = opening[_TAR_MARK] == b"ustar" or (opening.startswith(_COMPRESSED) and _TAR_NAME.search(path.name))
    if not (is_zip or begins_as_tar or _opens_as_tar(path)):
        raise PlainnetError(
            f"{path} is not a zip or tar archive, a table or an .npz file. Give one of those, or a folder. "
            "Unpack any other archive first."
        )
    read = _zip_members if is_zip else _tar_members
    try:
        members = {PurePosixPath(name): content for name, content in read(path)}
    except RuntimeError as error:  # which is how zipfile refuses a password, or a method such as Windows's Deflate64
        reason = "needs a password" if "password" in str(error) else "is compressed in a way that Python cannot read"
        raise PlainnetError(f"{path} {reason}. Unpack it and give the folder.") from error
    except UnicodeDecodeError as error:
        raise PlainnetError(f"The names in {path} are not in UTF-8. Unpack it and give the folder.") from error
    except (*DECOMPRESSION_ERRORS, tarfile.TarError, zipfile.BadZipFile) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise PlainnetError(f"{path} is damaged ({reason}). Get a fresh copy.") from error
    hidden += {f"{path}/{part}" for name in members for part in name.parts[:-1] if _may_be_the_users(part)}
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
    with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:  # Linux's and macOS's zips do not say so
        members = [member for member in archive.infolist() if not member.is_dir()]
        check_unpacked_size(path, sum(member.file_size for member in members))
        for member in members:
            yield member.filename.replace("\\", "/"), archive.read(member)


def _tar_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(path) as archive:
        size = 0
        contents = {}
        links = {}
        for member in archive:
            name = posixpath.normpath(member.name)
            if member.isfile():
                check_unpacked_size(path, size := size + member.size)
                contents[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
            elif member.islnk() or member.issym():
                links[name] = posixpath.normpath(
                    posixpath.join(posixpath.dirname(name) * member.issym(), member.linkname)
                )
        yield from contents.items()
        yield from _followed(links, contents)
        # tarfile takes a cut or a damaged header for the end, and stops short of the compressor's checksum.
        archive.fileobj.seek(archive.offset)
        ending = archive.fileobj.read(1 << 24)
        if len(ending) < tarfile.BLOCKSIZE or any(ending[: tarfile.BLOCKSIZE]):
            raise tarfile.ReadError("it ends early")


def _followed(links: dict[str, str], contents: dict[str, bytes]) -> Iterator[tuple[str, bytes]]:
    """A link that leads out of the archive is an empty file, and so is named when it is read."""
    names = sorted(contents)
    spare = _MOST_LINKED_FILES
    for name, target in links.items():
        for _ in range(_LONGEST_CHAIN):
            target = links.get(target, target)
        inside = names[bisect_left(names, f"{target}/") : bisect_left(names, f"{target}0")]  # 0 comes after /
        if (spare := spare - len(inside)) < 0:
            raise tarfile.ReadError("its links lead to too many files")
        if not inside:
            yield name, contents.get(target, b"")
        elif not name.startswith(f"{target}/"):
            yield from ((name + file.removeprefix(target), contents[file]) for file in inside)

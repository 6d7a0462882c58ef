"""Fetch a file once, go on after a break, and use it only if its checksum is right."""

import hashlib
import os
import time
from collections.abc import Mapping
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

import requests

from plainnet.cache import holding
from plainnet.errors import PlainnetError, WriteError
from plainnet.files import PARTIAL_SUFFIX
from plainnet.terminal import file_size, progress, say

_TRIES_WITHOUT_PROGRESS = 3
_SECONDS_BETWEEN_TRIES = 1
_SECONDS_OF_SILENCE = 60
_BYTES_AT_ONCE = 1 << 16


class DownloadError(PlainnetError):
    def __init__(self, url: str, reason: str, cure: str) -> None:
        super().__init__(url, reason, cure)
        self.url = url
        self.reason = reason
        self.cure = cure

    def __str__(self) -> str:
        return f"Could not download {self.url} ({self.reason}). Try again, or get the file elsewhere and {self.cure}."


def fetch(
    url: str, checksum: str, path: Path, partial: Path | None = None, headers: Mapping[str, str] | None = None
) -> Path:
    """`path`, downloaded first if it is missing or damaged. What has come so far waits in `partial`."""
    if _is_intact(path, checksum):
        return path
    partial = partial or path.with_name(path.name + PARTIAL_SUFFIX)
    headers = {"user-agent": f"plainnet/{version('plainnet')}", **(headers or {}), "accept-encoding": "identity"}
    try:
        for folder in (path.parent, partial.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with holding(partial):
            if not _is_intact(path, checksum):  # unless another command has just fetched it
                if not _download(url, checksum, partial, headers):
                    raise DownloadError(url, "its checksum is wrong", f"save it as {path}")
                partial.replace(path)
    except requests.RequestException as error:
        reason = "the connection failed" if error.response is None else f"HTTP {error.response.status_code}"
        kept = f"; the first {file_size(size)} are kept" if (size := _size(partial)) else ""
        raise DownloadError(url, reason + kept, f"save it as {path}") from error
    except OSError as error:
        raise WriteError(path, error.strerror or str(error)) from error
    return path


def _is_intact(path: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest() == expected


def _size(partial: Path) -> int:
    return partial.stat().st_size if partial.exists() else 0


def _download(url: str, checksum: str, partial: Path, headers: Mapping[str, str]) -> bool:
    """Whether `partial` is now right. If not, it is gone."""
    for _ in range(2 if _size(partial) else 1):  # an earlier command's part may be the one at fault
        _keep_trying(url, partial, headers)
        if _is_intact(partial, checksum):
            return True
        partial.unlink(missing_ok=True)
    return False


def _keep_trying(url: str, partial: Path, headers: Mapping[str, str]) -> None:
    most = _size(partial)
    failures = 0
    while True:
        try:
            return _append(url, partial, headers)
        except requests.RequestException as error:
            failures = 0 if _size(partial) > most else failures + 1
            most = max(most, _size(partial))
            is_refused = error.response is not None and error.response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR
            if is_refused or failures == _TRIES_WITHOUT_PROGRESS:
                raise
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _append(url: str, partial: Path, headers: Mapping[str, str]) -> None:
    start = _size(partial)
    rest = {"range": f"bytes={start}-"} if start else {}
    with requests.get(url, headers={**headers, **rest}, stream=True, timeout=_SECONDS_OF_SILENCE) as response:
        if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # there is no more
            return
        response.raise_for_status()
        start = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        length = response.headers.get("content-length", "")
        total = start + int(length) if length.isdecimal() else 0
        amount = f" ({file_size(total - start)}{' left' if start else ''})" if total else ""
        say(f"Downloading {url}{amount}")
        with partial.open("ab" if start else "wb") as file, progress("Downloading", total, start) as advance:
            for piece in response.iter_content(_BYTES_AT_ONCE):
                advance(file.write(piece))
            file.flush()
            os.fsync(file.fileno())

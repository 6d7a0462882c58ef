"""Fetch a file once, and use it only if its checksum is right."""

import logging
from pathlib import Path

import pooch

from plainnet.errors import PlainnetError
from plainnet.terminal import say


def fetch(url: str, checksum: str, path: Path) -> Path:
    """`path`, downloaded first if it is missing or damaged. A failed download leaves nothing behind."""
    if not path.exists():
        say(f"Downloading {url}")
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, checksum, path.name, path.parent, downloader=pooch.HTTPDownloader(timeout=30))
    except ValueError as error:
        raise _failure(url, path, "it was cut short or changed: its checksum is wrong") from error
    except OSError as error:  # which the errors of requests are too
        response = getattr(error, "response", None)
        reason = error.strerror or "the connection failed" if response is None else f"HTTP {response.status_code}"
        raise _failure(url, path, reason) from error
    return path


def _failure(url: str, path: Path, reason: str) -> PlainnetError:
    return PlainnetError(
        f"Could not download {url} ({reason}). Try again, or get the file elsewhere and save it as {path}."
    )

"""Read every image of a listing once: set the bad ones aside, and note the rest's hashes, sizes and values."""

import io
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from plainnet import processes
from plainnet.cache import cache_folder, holding, mark_used
from plainnet.data.dataset import Dataset, Listing, Sample, Skipped, digest_of
from plainnet.data.deep import DeepImage, Span
from plainnet.data.images import DECODING, decode, name_of
from plainnet.data.tree import content_of, stamp_of
from plainnet.errors import PlainnetError, UnreadableImageError
from plainnet.files import write_file
from plainnet.parallel import in_parallel
from plainnet.terminal import progress, so_many, warn

_FACTS = np.dtype(
    [
        ("key", "<u8"),
        ("digest", "<u8"),
        ("pixel_digest", "<u8"),
        ("size", "<i4", 2),
        ("kind", "S7"),
        ("low", "<f8"),
        ("high", "<f8"),
    ]
)
_SCALE = 256  # what a large JPEG is reduced for; every byte of it is still read
# Small images stay decoded, as that is most of their cost.
_LARGEST_KEPT = 64 * 64
_MOST_BYTES_KEPT = 256 << 20
_FEWEST_REMEMBERED = 100
_MOST_WARNINGS = 10
_SECONDS_BETWEEN_SAVES = 60


def survey(listing: Listing, location: str) -> Dataset:
    """Files that have not changed since an earlier survey of `location`, even a stopped one, are not read again."""
    images = list(listing.images)
    keys = np.array([_key(image) for image in listing.images], np.uint64)
    memory = cache_folder() / "surveys" / f"{digest_of(ascii((location, DECODING)).encode()):016x}.npy"
    if np.count_nonzero(keys) < _FEWEST_REMEMBERED:
        facts, good, failures = _examine_all(images, keys, None, torch.get_num_threads())
    else:
        mark_used(memory)
        with holding(memory):  # the machine's other processes wait, and leave this one their cores
            threads = torch.get_num_threads() * processes.world().on_this_machine
            facts, good, failures = _examine_all(images, keys, memory, threads)
    if not good.any():
        raise PlainnetError(f"No image in {location} can be read. The first is {': '.join(failures[0])}.")
    warn_of(skipped := [*listing.skipped, *failures])
    return _keep(listing, images, facts, good, skipped)


def _examine_all(
    images: list[Sample], keys: np.ndarray, memory: Path | None, threads: int
) -> tuple[np.ndarray, np.ndarray, list[Skipped]]:
    """Each image's facts, whether it is good, and why the others are not. Small ones are replaced by their pixels."""
    facts, good = _recall(memory, keys)
    new = np.flatnonzero(~good).tolist()
    failures = []
    room = _MOST_BYTES_KEPT
    saved = time.monotonic()
    try:
        with progress("Checking images", len(new)) as advance:
            for row, outcome in zip(new, in_parallel(_examine, [images[row] for row in new], threads), strict=True):
                if isinstance(outcome, Skipped):
                    failures.append(outcome)
                else:
                    facts[row] = (keys[row], *outcome[0])
                    good[row] = True
                    pixels = outcome[1]
                    if pixels is not None and (room := room - pixels.nbytes) >= 0:
                        images[row] = pixels
                if memory and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    _remember(memory, facts[good])
                    saved = time.monotonic()
                advance(1)
    finally:
        if memory and good[new].any():
            _remember(memory, facts[good])
    return facts, good, failures


def _key(image: Sample) -> int:
    """Changes when the file does. Zero for what is not remembered."""
    if isinstance(image, np.ndarray):
        return 0
    if not isinstance(image, Path):
        return digest_of(image.stamp.encode() or content_of(image))
    try:
        return digest_of(stamp_of(image).encode())
    except OSError:
        return 0


def _examine(image: Sample) -> tuple[tuple[object, ...], np.ndarray | None] | Skipped:
    """The image's facts, and its pixels if they are worth keeping."""
    if isinstance(image, np.ndarray):
        digest = digest_of(image.tobytes())
        return (digest, digest, image.shape[1::-1], "", 0, 0), None
    try:
        decoded = decode(image, _SCALE)
        digest = digest_of(content_of(image))
    except UnreadableImageError as error:
        return Skipped(error.name, error.reason)
    pixels, span = (decoded.samples, decoded.span) if isinstance(decoded, DeepImage) else (np.asarray(decoded), None)
    height, width = pixels.shape[:2]
    pixel_digest = digest_of(np.ascontiguousarray(pixels).data) ^ abs(height - width)  # plain images differ by shape
    is_kept = span is None and height * width <= _LARGEST_KEPT
    return (digest, pixel_digest, (width, height), *(span or ("", 0, 0))), pixels if is_kept else None


def _recall(memory: Path | None, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Facts for each key, and whether they are known."""
    with suppress(OSError, ValueError, EOFError):  # a lost record only costs time
        remembered = np.load(memory) if memory else np.zeros(0, _FACTS)
        if remembered.dtype == _FACTS and remembered.size:
            facts = remembered[np.searchsorted(remembered["key"], keys).clip(max=len(remembered) - 1)]
            return facts, (facts["key"] == keys) & (keys != 0)
    return np.zeros(len(keys), _FACTS), np.zeros(len(keys), bool)


def _remember(memory: Path, facts: np.ndarray) -> None:
    np.save(content := io.BytesIO(), facts[np.argsort(facts["key"])])
    with suppress(OSError, PlainnetError):
        memory.parent.mkdir(parents=True, exist_ok=True)
        write_file(memory, content.getvalue())


def warn_of(skipped: list[Skipped]) -> None:
    for name, reason in skipped[:_MOST_WARNINGS]:
        warn(f"Skipped {name}: {reason}.")
    if len(skipped) > _MOST_WARNINGS:
        warn(f"Skipped {so_many(len(skipped) - _MOST_WARNINGS, 'more file')}. The report lists them.")


def _keep(
    listing: Listing, images: list[Sample], facts: np.ndarray, good: np.ndarray, skipped: list[Skipped]
) -> Dataset:
    """The `good` rows, without the classes and splits that lost all of theirs."""
    rows = np.flatnonzero(good).tolist()
    places = np.cumsum(good) - 1
    facts = facts[good]
    stays = np.ones(len(listing.classes), bool)
    stays[np.setdiff1d(listing.labels, listing.labels[good])] = False
    for label in np.flatnonzero(~stays):
        warn(f"The class {listing.classes[label]!r} is left out, because none of its files can be read.")
    names = [f"image {row}" if isinstance(x := listing.images[row], np.ndarray) else name_of(x) for row in rows]
    deep = facts[facts["kind"] != b""][["kind", "low", "high"]].tolist()
    return Dataset(
        classes=tuple(name for name, kept in zip(listing.classes, stays, strict=True) if kept),
        images=[images[row] for row in rows],
        labels=(np.cumsum(stays) - 1)[listing.labels[good]],
        splits={name: places[own[good[own]]] for name, own in listing.splits.items() if good[own].any()},
        groups=None if listing.groups is None else listing.groups[good],
        skipped=skipped,
        names=names,
        digests=facts["digest"].copy(),
        pixel_digests=facts["pixel_digest"].copy(),
        sizes=facts["size"].copy(),
        spans=[Span(kind.decode(), low, high) for kind, low, high in deep],
    )

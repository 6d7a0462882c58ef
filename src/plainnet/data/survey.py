"""Read every image of a listing once: set the bad ones aside, and note the rest's hashes, sizes and values."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plainnet import processes
from plainnet.cache import cache_folder, holding, mark_used
from plainnet.data.copies import FLAT, SIDE, find_copies, thumbnail
from plainnet.data.dataset import NO_GROUP, Dataset, Listing, Sample, Skipped, digest_of, finding, hashed_groups
from plainnet.data.deep import Channels, DeepImage, Span
from plainnet.data.images import DECODING, Encoded, decode, name_of, open_image
from plainnet.data.known import NAMES, OFFICIAL_SHAPES, are_wnids, imagenet_classes
from plainnet.data.reading import Reading
from plainnet.data.tree import content_of, stamp_of
from plainnet.errors import PlainnetError, UnreadableImageError
from plainnet.files import replacing
from plainnet.outputs import MAKER
from plainnet.parallel import in_parallel
from plainnet.terminal import progress, so_many, warn

_FACTS = [
    ("key", "<u8"),
    ("digest", "<u8"),
    ("pixel_digest", "<u8"),
    ("size", "<i4", 2),
    ("kind", "S7"),
    ("low", "<f8"),
    ("high", "<f8"),
    ("patient", "<u8"),
    ("unused_planes", "?"),
]
_THUMBNAIL = ("thumbnail", "u1", (SIDE, SIDE))
_PATIENTS = "DICOM patient"
_SCALE = 256  # what a large JPEG is reduced for; every byte of it is still read
# Small images stay decoded, as that is most of their cost.
_LARGEST_KEPT = 64 * 64
_MOST_BYTES_KEPT = 256 << 20
_FEWEST_REMEMBERED = 100
_MOST_WARNINGS = 10
_SECONDS_BETWEEN_SAVES = 60


def survey(listing: Listing, location: str, reading: Reading) -> Dataset:
    """Files that have not changed since an earlier survey of `location`, even a stopped one, are not read again."""
    images = list(listing.images)
    keys = np.array([_key(image) for image in listing.images], np.uint64)
    kind = np.dtype(_FACTS if is_official(listing, location) else [*_FACTS, _THUMBNAIL])
    examine = partial(_examine, channels=reading.channels, with_thumbnail="thumbnail" in (kind.names or ()))
    memory = (
        cache_folder() / "surveys" / f"{digest_of(ascii((location, DECODING, reading.channels)).encode()):016x}.npy"
    )
    if np.count_nonzero(keys) < _FEWEST_REMEMBERED:
        facts, good = _recall(None, keys, kind)
        failures = _examine_all(images, examine, keys, facts, good, None, torch.get_num_threads())
    else:
        mark_used(memory)
        with holding(memory):  # the machine's other processes wait, and leave this one their cores
            threads = torch.get_num_threads() * processes.world().on_this_machine
            facts, good = _recall(memory, keys, kind)
            failures = _examine_all(images, examine, keys, facts, good, memory, threads)
    if not good.any():
        raise PlainnetError(f"No image in {location} can be read. The first is {': '.join(failures[0])}.")
    warn_of(skipped := [*listing.skipped, *failures])
    return _keep(replace(listing, skipped=skipped), location, images, facts, good, reading.finds_groups)


def _examine_all(
    images: list[Sample],
    examine: Callable[[Sample], Any],
    keys: np.ndarray,
    facts: np.ndarray,
    good: np.ndarray,
    memory: Path | None,
    threads: int,
) -> list[Skipped]:
    """Fills in the facts of those that are not yet known to be good, and replaces small ones by their pixels."""
    new = np.flatnonzero(~good).tolist()
    failures = []
    room = _MOST_BYTES_KEPT
    saved = time.monotonic()
    try:
        with progress("Checking images", len(new)) as advance:
            for row, outcome in zip(new, in_parallel(examine, [images[row] for row in new], threads), strict=True):
                if isinstance(outcome, Skipped):
                    failures.append(outcome)
                else:
                    found, pixels = outcome
                    facts[row] = (keys[row], *found)
                    good[row] = True
                    if pixels is not None and (room := room - pixels.nbytes) >= 0:
                        images[row] = pixels
                if memory and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    _remember(memory, _by_key(facts, good))
                    saved = time.monotonic()
                advance(1)
    finally:
        if memory and good[new].any():
            _remember(memory, _by_key(facts, good))
    return failures


def _key(image: Sample) -> int:
    """Changes when the file does. Zero for what is not remembered."""
    if isinstance(image, np.ndarray | DeepImage):
        return 0
    if not isinstance(image, Path):
        return digest_of(image.stamp.encode() or content_of(image))
    try:
        return digest_of(stamp_of(image).encode())
    except OSError:
        return 0


def _examine(
    image: Sample, channels: Channels, with_thumbnail: bool
) -> tuple[tuple[object, ...], np.ndarray | None] | Skipped:
    """The image's facts, and its pixels if they are worth keeping."""
    if isinstance(image, np.ndarray):
        digest = digest_of(image.tobytes())
        small = [thumbnail(open_image(image))] if with_thumbnail else []
        return (digest, digest, image.shape[1::-1], "", 0, 0, NO_GROUP, False, *small), None
    try:
        decoded = decode(image, _SCALE, channels)
        digest = digest_of(image.samples.tobytes() if isinstance(image, DeepImage) else content_of(image))
    except UnreadableImageError as error:
        return Skipped(error.name, error.reason)
    if decoded.info.get("Software") == MAKER:
        return Skipped(name_of(image), "it is a picture that plainnet drew")
    span = None
    if isinstance(decoded, DeepImage):
        pixels = decoded.samples
        span = decoded.span
        shown = decoded.scaled(span.low, span.high + (span.low == span.high), clips=True)
    else:
        pixels = np.asarray(shown := decoded)
    height, width = pixels.shape[:2]
    pixel_digest = digest_of(np.ascontiguousarray(pixels).data) ^ abs(height - width)  # plain images differ by shape
    patient = hashed_groups(_PATIENTS, [decoded.info["patient"]])[0] if "patient" in decoded.info else NO_GROUP
    facts = (
        digest,
        pixel_digest,
        (width, height),
        *(span or ("", 0, 0)),
        patient,
        decoded.info.get("unused_planes", False),
    )
    is_kept = span is None and height * width <= _LARGEST_KEPT
    return (*facts, thumbnail(shown)) if with_thumbnail else facts, pixels if is_kept else None


def _recall(memory: Path | None, keys: np.ndarray, kind: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Facts for each key, and whether they are known."""
    with suppress(OSError, ValueError, EOFError):  # a lost record only costs time
        remembered = np.load(memory) if memory else np.zeros(0, kind)
        if remembered.dtype == kind and remembered.size:
            facts = remembered[np.searchsorted(remembered["key"], keys).clip(max=len(remembered) - 1)]
            return facts, (facts["key"] == keys) & (keys != 0)
    return np.zeros(len(keys), kind), np.zeros(len(keys), bool)


def _by_key(facts: np.ndarray, good: np.ndarray) -> np.ndarray:
    return facts[np.flatnonzero(good)[np.argsort(facts["key"][good])]]


def _remember(memory: Path, array: np.ndarray) -> None:
    with suppress(OSError, PlainnetError):
        memory.parent.mkdir(parents=True, exist_ok=True)
        with replacing(memory) as partial_file:
            np.save(partial_file, array)


@processes.rank_zero_only
def _near_copies(facts: np.ndarray) -> np.ndarray:
    """The search goes by the order of the images' hashes, so that no name affects it."""
    digests, rows = np.unique(facts["pixel_digest"], return_index=True)
    memory = cache_folder() / "surveys" / f"{digest_of(digests.tobytes() + ascii(DECODING).encode()):016x}.npy"
    with suppress(OSError, ValueError, EOFError, IndexError):
        mark_used(memory)
        return rows[np.load(memory)].reshape(-1, 2)
    pairs = find_copies(facts["thumbnail"][rows], facts["size"][rows].prod(1) <= _LARGEST_KEPT)
    if len(rows) >= _FEWEST_REMEMBERED:
        _remember(memory, pairs)
    return rows[pairs]


def warn_of(skipped: list[Skipped]) -> None:
    for name, reason in skipped[:_MOST_WARNINGS]:
        warn(f"Skipped {name}: {reason}.")
    if len(skipped) > _MOST_WARNINGS:
        warn(f"Skipped {so_many(len(skipped) - _MOST_WARNINGS, 'more file')}. The report lists them.")


def _keep(
    listing: Listing, location: str, images: list[Sample], facts: np.ndarray, good: np.ndarray, finds_groups: bool
) -> Dataset:
    """The `good` rows, without the classes and splits that lost all of theirs."""
    rows = np.flatnonzero(good).tolist()
    places = np.cumsum(good) - 1
    facts = facts if good.all() else facts[good]
    stays = np.ones(len(listing.classes), bool)
    stays[np.setdiff1d(listing.labels, listing.labels[good])] = False
    for label in np.flatnonzero(~stays):
        warn(f"The class {listing.classes[label]!r} is left out, because none of its files can be read.")
    is_file = Path | Encoded
    names = [name_of(image) if isinstance(image := listing.images[row], is_file) else f"image {row}" for row in rows]
    groups = {signal: hashes[good] for signal, hashes in listing.groups.items()}
    if finds_groups and len(np.setdiff1d(facts["patient"], NO_GROUP)) > 1:  # anonymisers give all the same name
        groups[_PATIENTS] = facts["patient"].copy()
    has_thumbnails = "thumbnail" in (facts.dtype.names or ())
    is_blank = np.ptp(facts["thumbnail"], axis=(1, 2)) <= FLAT if has_thumbnails else np.zeros(len(rows), bool)
    findings = list(listing.findings)
    for kind, is_so, message in (
        ("blank", is_blank, "Blank, or nearly so"),
        ("unused planes", facts["unused_planes"], "With bands, pages or frames that are not read (see --channels)"),
    ):
        if is_so.any():
            findings.append(finding(kind, message, [names[row] for row in np.flatnonzero(is_so)]))
    deep = facts[["kind", "low", "high"]][facts["kind"] != b""].tolist()
    kept = {
        "classes": tuple(name for name, kept in zip(listing.classes, stays, strict=True) if kept),
        "images": [images[row] for row in rows],
        "labels": (np.cumsum(stays) - 1)[listing.labels[good]],
        "targets": None if listing.targets is None else listing.targets[good],
        "splits": {name: places[own[good[own]]] for name, own in listing.splits.items() if good[own].any()},
        "groups": groups,
        "findings": findings,
    }
    return Dataset(
        **vars(listing) | kept,
        location=location,
        names=names,
        digests=facts["digest"].copy(),
        pixel_digests=facts["pixel_digest"].copy(),
        sizes=facts["size"].copy(),
        spans=[Span(kind.decode(), low, high) for kind, low, high in deep],
        near_copies=_near_copies(facts) if finds_groups and has_thumbnails else np.zeros((0, 2), int),
    )


def is_official(listing: Listing, location: str) -> bool:
    """Whether it is a public set, whose scores compare with published ones only on its own splits."""
    sizes = tuple(len(listing.splits.get(name, ())) for name in ("train", "test"))
    is_imagenet = len(listing.classes) == len(imagenet_classes()) and are_wnids(listing.classes)
    return location in NAMES or is_imagenet or (len(listing.classes), *sizes) in OFFICIAL_SHAPES

"""MNIST's IDX files: a big-endian header, then bytes. They may be gzipped."""

import gzip
import hashlib
import io
import math
import re
import struct

import numpy as np

from plainnet.data.dataset import Listing, Part, join_parts
from plainnet.data.images import name_of
from plainnet.data.known import FASHION_CLASSES, FASHION_LABEL_DIGESTS
from plainnet.data.tree import DECOMPRESSION_ERRORS, File, check_unpacked_size, content_of
from plainnet.errors import PlainnetError

FILE_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte(\.gz)?")
_SPLITS = {"train": "train", "t10k": "test"}
_UNSIGNED_BYTES = 0x0800


def read(files: dict[str, File]) -> Listing:
    found = {match.group(1, 2): file for name, file in files.items() if (match := FILE_NAME.fullmatch(name))}
    parts = []
    for prefix, split in _SPLITS.items():
        images = found.get((prefix, "images"))
        labels = found.get((prefix, "labels"))
        if images and labels:
            parts.append(Part(name_of(images), split, _read_array(images, 3), _read_array(labels, 1)))
        elif alone := images or labels:
            raise PlainnetError(
                f"{name_of(alone)} needs its {prefix}-{'labels' if images else 'images'} file beside it."
            )
    if any(hashlib.sha256(np.asarray(part.labels).tobytes()).hexdigest() in FASHION_LABEL_DIGESTS for part in parts):
        return join_parts(FASHION_CLASSES, parts)
    return join_parts([str(label) for label in range(1 + max(int(np.max(part.labels)) for part in parts))], parts)


def _read_array(file: File, dimensions: int) -> np.ndarray:
    name = name_of(file)
    stored = io.BytesIO(content_of(file))
    try:
        with gzip.GzipFile(fileobj=stored) if name.endswith(".gz") else stored as stream:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
            if magic != _UNSIGNED_BYTES + dimensions and magic >> 16 == 0:
                raise PlainnetError(f"{name} is not an IDX array of bytes with {dimensions} axes, as MNIST's is.")
            if magic >> 16 or 0 in shape:
                raise EOFError("its header is not IDX")
            check_unpacked_size(name, math.prod(shape))
            content = stream.read(math.prod(shape) + 1)
            if len(content) != math.prod(shape):
                raise EOFError("its length does not match its header")
    except (*DECOMPRESSION_ERRORS, struct.error) as error:
        raise PlainnetError(f"{name} is damaged ({error}). Get a fresh copy.") from error
    return np.frombuffer(content, np.uint8).reshape(shape)

"""What the name of a file, folder, column or class says about it."""

import math
import re
import unicodedata
from functools import lru_cache

from plainnet.data.dataset import SPLIT_SPELLINGS

_SPLITS = SPLIT_SPELLINGS | {
    "trn": "train",
    "trainval": "train",
    "dev": "validation",
    "eval": "test",
    "evaluation": "test",
    "holdout": "test",
}
_GLUED_SPLIT = re.compile(r"(train|training|test|testing|val|valid|validation)(set|data|images?|imgs?|list|labels)s?")
_CONTAINER = re.compile(
    r"(image|img|photo|picture|pic|file|data|dataset|set|part|shard|batch|chunk|fold|split|folder|jpe?g|png|tiff?|dicom)e?s?"
)
SUBJECT = re.compile(
    r"(patient|subject|participant|person|individual|donor|animal|mouse|plant|specimen|lesion|case|study|exam|series|scan"
    r"|slide|video|sequence|session)"
)
_DECIMAL = re.compile(r"(-?\d+)[.,](\d*?)0*")
_MISSING = {
    "",
    "na",
    "n/a",
    "nan",
    "null",
    "?",
    "-",
    "#n/a",
    "#div/0!",
    "#value!",
    "#ref!",
    "#num!",
    "#name?",
    "<na>",
    "unlabeled",
    "unlabelled",
}


def words(name: str) -> list[str]:
    """In lower case, without digits or punctuation. A capital after a small letter starts a new one."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=4096)
def split_of(name: str) -> str | None:
    """The split that a name such as `seg_train`, `PublicTest` or `test1` speaks of."""
    bare = (glued[1] if (glued := _GLUED_SPLIT.fullmatch(word)) else word for word in words(name))
    found = {_SPLITS[word] for word in bare if word in _SPLITS}
    return found.pop() if len(found) == 1 else "train" if found == {"train", "validation"} else None


def is_container(name: str) -> bool:
    """Whether a name such as `images_part_2` or `training_set` says nothing of what the images show."""
    own = words(name)
    return bool(own) and all(_CONTAINER.fullmatch(word) or split_of(word) for word in own)


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))  # macOS spells accents in two code points


def as_number(text: str) -> float | None:
    try:
        number = float(unicodedata.normalize("NFKC", text).replace(",", ".", 1))
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def identity(name: str) -> str:
    """The same for `Benign` and `benign`, and for `1` and `1.0`. Single letters keep their case."""
    name = tidy(name)
    if decimal := _DECIMAL.fullmatch(name):
        return f"{decimal[1]}.{decimal[2]}".rstrip(".")
    return name if len(name) == 1 else name.casefold()


def is_missing(cell: str) -> bool:
    return cell.strip(" ").lower() in _MISSING  # other white space marks an empty list of tags

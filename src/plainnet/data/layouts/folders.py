"""What the folders in an image's path say: its split, its class, and the subject that it shows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from plainnet.data.names import identity, is_container, split_of, tidy
from plainnet.terminal import abridged

Folder = tuple[str, ...]
_FEWEST_SHARED_SUBJECTS = 5
_FEWEST_OWN_SUBJECTS = 4
_NUMBERED = re.compile(r"\D+\d+.*")


class Place(NamedTuple):
    split: str | None
    names: Folder
    """The folders that say something about the images, from the class down."""
    stray: str = ""
    """The folder, if it lies beside the splits and is none."""


def read_places(folders: Collection[Folder], as_they_are: bool = False) -> dict[Folder, Place]:
    """Splits, shards and folders that only wrap the data are taken out of each path. `as_they_are` keeps shards."""
    below: dict[Folder, set[str]] = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            below[folder[:depth]].add(name)
    splits = {
        parent: _splits_among(names, {n for n in names if (*parent, n) in below}) for parent, names in below.items()
    }
    are_shards = {parent: not as_they_are and all(map(is_container, names)) for parent, names in below.items()}
    places = {}
    for folder in folders:
        split = None
        names = []
        stray = ""
        for depth, name in enumerate(folder):
            if name in (own := splits[folder[:depth]]):
                split = split or own[name]
            elif split and below[folder[:depth]] == {name} and split_of(name) == split:
                continue  # as in seg_train/seg_train
            elif own and split is None:
                stray = name
            elif not are_shards[folder[:depth]]:
                names.append(tidy(name))
        places[folder] = Place(split, tuple(names), stray if split is None else "")
    depth = _wrapping_depth({place.names for place in places.values() if not place.stray})
    return {folder: place._replace(names=place.names[depth * (not place.stray) :]) for folder, place in places.items()}


def _splits_among(names: set[str], with_subfolders: set[str]) -> dict[str, str]:
    """Those of these siblings that are splits. A train or a test tube among other things is a class."""
    splits = {name: split for name in names if (split := split_of(name))}
    is_plain = any(is_container(name) and (name in with_subfolders or all(map(is_container, names))) for name in splits)
    return splits if is_plain or (len(set(splits.values())) > 1 and 2 * len(splits) >= len(names)) else {}


def _wrapping_depth(folders: set[Folder]) -> int:
    """How many folders merely wrap the data: they are alone, and hold other folders."""
    depth = 0
    while len({path[depth] for path in folders if len(path) > depth}) == 1:
        below = {path[depth + 1] for path in folders if len(path) > depth + 1}
        has_own_images = any(len(path) == depth + 1 for path in folders)
        if len(below) <= has_own_images:
            break
        depth += 1
    return depth


def doubt_about_classes(places: Iterable[Place]) -> str:
    """Why the first level of folders may not be the classes. Empty if it is."""
    inside: dict[str, set[str]] = defaultdict(set)
    for place in places:
        if place.stray and place.names:
            return f"{place.stray!r} is beside the splits but is not train, val or test. Move it, or give one folder"
        if place.names and not place.stray:
            inside[place.names[0]].update(place.names[1:2])
    common = set().union(*inside.values())
    is_crossed = len(inside) > 1 < len(common) and sum(map(len, inside.values())) >= 0.8 * len(inside) * len(common)
    if not is_crossed or all(map(_NUMBERED.fullmatch, common)):
        return ""
    return (
        f"the classes could be {abridged(sorted(inside))} or, inside each of those, {abridged(sorted(common))}. "
        "Use --label folder for the first, or --label-pattern '([^/]+)/[^/]+$' for the folder that holds each image"
    )


def subjects(places: Sequence[Place], labels: Sequence[int], is_asked: bool) -> tuple[list[str], bool]:
    """For each image, the folder that is likeliest to be its subject; and whether they are too few to be sure."""
    pairs = set(zip(places, labels, strict=True))
    best: dict[tuple[Place, int], str] = {}
    for depth in range(max(len(place.names) for place, _ in pairs)):
        names = {pair: identity(pair[0].names[depth]) for pair in pairs if len(pair[0].names) > depth}
        distinct = set(names.values())
        are_classes = len({(name, label) for (_, label), name in names.items()}) <= 1.2 * len(
            {label for _, label in names}
        )
        if len(distinct) > max(1, len(set(best.values()))) and not are_classes:
            best = names
    distinct = set(best.values())
    by_class = defaultdict(set)
    for (_, label), name in best.items():
        by_class[label].add(name)
    are_own = sum(map(len, by_class.values())) == len(distinct)
    if not are_own and _numbering_restarts(list(by_class.values())):
        best = {(place, label): f"{identity(place.names[0])}/{name}" for (place, label), name in best.items()}
        are_own = True
    is_enough = len(set(best.values())) >= (_FEWEST_OWN_SUBJECTS if are_own else _FEWEST_SHARED_SUBJECTS)
    held, taught = (
        {name for (place, _), name in best.items() if (place.split == "train") is side} for side in (False, True)
    )
    are_kinds = (
        len(held & taught) >= 0.9 * len(held)
        and not any(map(_NUMBERED.fullmatch, distinct))
        and not "".join(distinct).isdigit()
    )
    is_enough = is_enough and not (held and are_kinds)  # such as varieties, which the publisher put in every split
    return [best.get(pair, "") for pair in zip(places, labels, strict=True)], not (is_enough or is_asked)


def _numbering_restarts(names_by_class: list[set[str]]) -> bool:
    """Whether each class counts its own subjects from one, so that a number does not mean the same in all."""
    numbers = [sorted(int(re.sub(r"\D", "", name)[:18] or -1) for name in names) for names in names_by_class]
    is_counted = all(own[0] in (0, 1) and own == list(range(own[0], own[0] + len(own))) for own in numbers)
    return is_counted and len(set(map(len, numbers))) > 1

"""What the labels mean: classes, tags or measurements, and which spellings are the same."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from plainnet.data.layouts.table import TAG_SEPARATOR
from plainnet.data.names import as_number, identity, is_missing, tidy, words
from plainnet.errors import PlainnetError
from plainnet.terminal import abridged

TRUTHS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False}
_MOST_CLASSES_OF_MEASUREMENTS = 10
_FIGURE = re.compile(r"[-+]?\d[\d.,'\s]*")
_MOST_TARGETS = 200_000_000
_MEASUREMENTS = {
    "age",
    "count",
    "score",
    "price",
    "weight",
    "length",
    "height",
    "size",
    "angle",
    "year",
    "value",
    "amount",
}
_QUALIFIERS = {"no", "not", "non", "without", "very", "un"}


class Labels(NamedTuple):
    cells: Sequence[str]
    """One for each row. Those of several columns are joined."""
    headings: tuple[str, ...]
    origin: str
    are_numbers: bool = False
    """Whether joined cells hold each column's number. Otherwise they list the columns that are marked."""


class Meaning(NamedTuple):
    task: str
    names: tuple[str, ...]
    codes: np.ndarray
    """For each row, its class or else zero, or -1 if it has no label."""
    targets: np.ndarray | None = None
    notes: Sequence[str] = ()


def joined(headings: Sequence[str], columns: Sequence[Sequence[str]], origin: str) -> Labels:
    truths = {cell: TRUTHS.get(identity(cell).lower()) for cell in set(chain(*columns))}
    are_numbers = any(truth is None and not is_missing(cell) and cell not in headings for cell, truth in truths.items())
    rows = zip(*columns, strict=True)
    if are_numbers:
        return Labels([TAG_SEPARATOR.join(row) for row in rows], tuple(headings), origin, True)
    tags = [heading + TAG_SEPARATOR for heading in headings]
    cells = [
        "".join(tag for tag, cell in zip(tags, row, strict=True) if truths.get(cell)) or TAG_SEPARATOR * any(row)
        for row in rows
    ]
    return Labels(cells, tuple(headings), origin)


def interpret(labels: Labels, task: str | None, from_paths: bool = False) -> Meaning:
    """A folder's name is a class unless the user says otherwise."""
    counts = Counter(labels.cells)
    absent = {
        cell for cell in counts if is_missing(cell) and (not from_paths or not cell or cell.lower().startswith("unlab"))
    }
    if "-1" in counts and len(counts) > 2 and all(cell.isdecimal() for cell in counts.keys() - absent - {"-1"}):
        absent |= {"-1"} if task != "regression" and len(counts.keys() - absent) > 2 else set()
    values = {cell: count for cell, count in counts.items() if cell not in absent}
    if not values:
        raise PlainnetError(f"{labels.origin} gives no image a label.")
    kind = (
        task
        if task in ("multilabel", "regression")
        else "classes"
        if task or from_paths
        else _recognise(values, labels)
    )
    if labels.are_numbers and kind != "regression":
        raise PlainnetError(f"The columns {abridged(labels.headings)} hold more than 0 and 1, so they are not {kind}.")
    if kind == "regression":
        rows: dict[str, Any] = {cell: _numbers(cell, labels) for cell in values}
        rows = {cell: row for cell, row in rows.items() if row is not None}
        return _with_targets(kind, labels.headings, rows, labels.cells)

    separator = _separator(values) if kind == "multilabel" else TAG_SEPARATOR
    tags = {cell: [tidy(tag) for tag in cell.split(separator) if tag.strip()] for cell in values}
    uses: Counter[str] = Counter()
    for cell, count in values.items():
        uses.update(dict.fromkeys(tags[cell], count))
    chosen, notes = _spellings(uses)
    names = sorted(set(chosen.values()))
    index = {name: code for code, name in enumerate(names)}
    if kind == "multilabel":
        if len(names) * len(labels.cells) > _MOST_TARGETS:
            raise PlainnetError(f"{labels.origin} has {len(names):,} tags, which is too many. Check --label.")
        rows = {cell: np.isin(np.arange(len(names)), [index[chosen[tag]] for tag in own]) for cell, own in tags.items()}
        return _with_targets(kind, names, rows, labels.cells)._replace(notes=notes)
    if several := next((own for own in tags.values() if len(own) > 1), None):
        raise PlainnetError(
            f"In {labels.origin} an image is both {several[0]} and {several[1]}. Use --task multilabel."
        )
    codes = {cell: index[chosen[own[0]]] for cell, own in tags.items() if own}
    return Meaning(task or kind, tuple(names), np.array([codes.get(cell, -1) for cell in labels.cells]), notes=notes)


def _with_targets(task: str, names: Sequence[str], rows: dict[str, Any], cells: Sequence[str]) -> Meaning:
    places = {cell: place for place, cell in enumerate(rows)}
    found = np.array([places.get(cell, -1) for cell in cells])
    return Meaning(
        task, tuple(names), found.clip(max=0), np.array([*rows.values(), [0] * len(names)], np.float32)[found]
    )


def _numbers(cell: str, labels: Labels) -> list[float | None] | None:
    parts = cell.split(TAG_SEPARATOR)
    if any(map(is_missing, parts)):
        return None
    if None in (numbers := list(map(as_number, parts))) or len(parts) != len(labels.headings):
        raise PlainnetError(f"A regression needs numbers, and {labels.origin} has {' '.join(parts)!r}.")
    return numbers


def _spellings(uses: Counter[str]) -> tuple[dict[str, str], list[str]]:
    """For each spelling, the commonest of those that mean the same."""
    alike = defaultdict(list)
    for name in sorted(uses, key=lambda name: (-uses[name], len(name), not name.islower(), name)):
        alike[identity(name)].append(name)
    merged = [" = ".join(own) for own in alike.values() if len(own) > 1]
    return {name: own[0] for own in alike.values() for name in own}, [f"Read as one: {abridged(merged)}"] * bool(merged)


def _separator(values: Sequence[str] | dict[str, int]) -> str:
    return next((mark for mark in (TAG_SEPARATOR, "|", ";", ",") if any(mark in cell for cell in values)), " ")


def _recognise(values: dict[str, int], labels: Labels) -> str:
    if labels.are_numbers:
        return "regression"
    numbers = [as_number(cell) for cell in values]
    shown = abridged([cell.replace(TAG_SEPARATOR, " ").strip() or "nothing" for cell in values])
    if len(values) > _MOST_CLASSES_OF_MEASUREMENTS and 2 * sum(map(bool, map(_FIGURE.fullmatch, values))) > len(values):
        commas = [cell for cell in values if "," in cell]
        are_thousands = commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
        odd = commas[0] if are_thousands else next((cell for cell in values if as_number(cell) is None), None)
        if odd is not None:
            raise PlainnetError(
                f"The labels in {labels.origin} look like numbers, but {odd!r} is not a plain one. "
                "Correct it, or use --task classes."
            )
    if None not in numbers:
        kind = _of_numbers(np.unique(np.array(numbers, float)), sum(values.values()), set(words(labels.headings[0])))
        question = "classes or measurements? Say which with --task classes or --task regression"
    else:
        kind = _of_words(values, set(words(labels.headings[0])))
        question = "classes, or lists of tags? Say which with --task classes or --task multilabel"
    if kind is None:
        raise PlainnetError(f"The labels in {labels.origin} are: {shown}. Are they {question}.")
    return kind


def _of_numbers(numbers: np.ndarray, images: int, heading: set[str]) -> str | None:
    is_repeated = images >= 2 * len(numbers)
    if (numbers != numbers.round()).any():
        return "classes" if len(numbers) <= _MOST_CLASSES_OF_MEASUREMENTS and is_repeated else "regression"
    if len(numbers) <= _MOST_CLASSES_OF_MEASUREMENTS:
        return "classes"
    is_numbering = numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1 and not heading & _MEASUREMENTS
    is_called_so = heading & {"class", "classes", "category", "species"} or (is_repeated and heading & {"label", "id"})
    return "classes" if is_called_so or (is_numbering and is_repeated) else None


def _of_words(values: dict[str, int], heading: set[str]) -> str | None:
    separator = _separator(values)
    lists = {cell: frozenset(tag.strip().casefold() for tag in cell.split(separator)) - {""} for cell in values}
    sets = set(lists.values())
    longer = [own for own in sets if len(own) > 1]
    if separator == TAG_SEPARATOR:  # where rows with no mark are either unlabelled or a class of their own, ask
        return "multilabel" if longer else None if frozenset() in sets else "classes"
    uses = Counter(chain(*sets))
    if not any(uses[tag] > 1 for own in longer for tag in own):
        return "classes"
    if separator in "|;":
        return "multilabel"
    alone = {tag for own in sets if len(own) == 1 for tag in own}
    is_combined = any(own <= alone for own in longer) or (
        len(longer) > 1 and len(set(map(identity, values))) > len(sets)
    )
    related = {
        own
        for whole in longer
        for tag in whole - _QUALIFIERS
        if whole - {tag} in sets
        for own in (whole, whole - {tag})
    }
    if (is_combined and len(sets) < 500) or heading & {"tags", "labels"} or len(related) >= max(3, 2 * len(sets) / 3):
        return None
    return "classes"

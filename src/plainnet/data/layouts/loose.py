"""Image files, labelled by their folders, by tables near them, or by a pattern in their paths."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from plainnet.data.dataset import Finding, Listing, Skipped
from plainnet.data.layouts import folders
from plainnet.data.layouts.assembly import Entries, assemble, matches
from plainnet.data.layouts.columns import Roles, find_roles
from plainnet.data.layouts.companions import sort_files
from plainnet.data.layouts.labels import Labels
from plainnet.data.layouts.lookup import Files, Finder
from plainnet.data.layouts.table import TAG_SEPARATOR, Table, read_tables
from plainnet.data.names import identity, is_missing, words
from plainnet.data.reading import Reading
from plainnet.data.tree import Tree, read_tree
from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.terminal import abridged

_NAME_BEFORE_A_NUMBER = r"([^/]+?)[._ -]?\d+[^/]*$"
_NOTE_FOLDERS = {"meta", "metadata", "annotation", "annotations", "labels", "lists", "splits", "csv", "tables"}
_MOST_CLASS_FOLDERS_IN_DOUBT = 10
_NUMBERED_THING = re.compile(r"(?!n\d{8})[a-z_ -]+\d+")


@dataclass
class _Told:
    """What the tables say of each image, by its key."""

    labels: dict[str, str] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)
    groups: dict[str, dict[str, str]] = field(default_factory=dict)
    has_split_column: bool = False
    source: Roles | None = None
    """The first that gives labels."""
    doubt: Roles = field(default_factory=Roles)
    """Of the tables that leave their labels open, the one that names most images."""
    unsettled: int = 0
    """How many that is."""
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def finder_for(folder: Path, reading: Reading) -> Finder:
    """For a table that is given by itself, and lies in this folder."""
    root = folder if reading.images is None else user_path(reading.images)
    if not root.is_dir():
        raise PlainnetError(f"There is no folder of images at '{root}'. Check --images.")

    def list_images() -> Files:
        images = sort_files(read_tree(root))[0]
        if images or reading.images is not None or _NOTE_FOLDERS.isdisjoint(words(root.name)):
            return images
        return {f"../{key}": file for key, file in sort_files(read_tree(root.parent))[0].items()}

    return Finder(root, list_images)


def read_table_file(path: Path, reading: Reading) -> Listing:
    finder = finder_for(path.parent, reading)
    return read_given_tables(read_tables(path, "", finder, reading, is_given=True), finder, reading)


def read_given_tables(tables: list[Table], finder: Finder, reading: Reading) -> Listing:
    """Only the images that they name."""
    keys = list(dict.fromkeys(key for table in tables for key in table.keys if key))
    places = _places(keys, reading)
    told = _gather(tables, reading, {place.names[0] for place in set(places) if place.names})
    if reading.label_pattern is not None or (reading.listed("label") == ["folder"] and told.source is None):
        labels = _labels_in_paths(keys, places, reading, tables[0].name)
    elif told.source is None or told.source.labels is None:
        raise PlainnetError(told.doubt.doubt or f"{tables[0].name} gives no image a label.")
    else:
        labels = told.source.labels._replace(cells=[told.labels.get(key, "") for key in keys])
    return _assemble(keys, places, labels, told, finder, reading)


def read(tree: Tree, origin: Path, reading: Reading) -> Listing:
    images, table_files, findings = sort_files(tree)
    finder = Finder(origin if origin.is_dir() else None, lambda: images)
    if reading.images is not None:
        finder = finder_for(origin, reading)
    tables = [
        table
        for key, file in table_files.items()
        for table in read_tables(
            file, "" if reading.images else posixpath.dirname(key), finder, reading, is_given=False
        )
    ]
    if tables and not finder.images:  # they give paths that lead elsewhere
        return read_given_tables(tables, finder, reading)
    if not finder.images:
        found = (
            " ".join(each.message for each in findings)
            or "Give class folders, a label table, or CIFAR, IDX or parquet files."
        )
        raise PlainnetError(f"{origin} holds no images. {found}")
    keys = list(finder.images)
    places = _places(keys, reading)
    classes = {place.names[0] for place in set(places) if place.names and not place.stray}
    told = _gather(tables, reading, classes)
    told.findings += findings
    is_column_asked = reading.label is not None and reading.listed("label") != ["folder"]
    if is_column_asked and told.source is None:
        raise PlainnetError(told.doubt.doubt or f"--label needs a table, and none in {origin} names its images.")
    if is_column_asked or (
        reading.label is reading.label_pattern is None and _tables_decide(told, keys, places, origin)
    ):
        keys, places, labels = _labels_in_tables(told, keys, places, reading)
    else:
        labels = _labels_in_paths(keys, places, reading, str(origin))
    return _assemble(keys, places, labels, told, finder, reading)


def _places(keys: Sequence[str], reading: Reading) -> list[folders.Place]:
    parents = [key.rpartition("/")[0] for key in keys]
    parts = {parent: tuple(parent.split("/")) if parent else () for parent in set(parents)}
    found = folders.read_places(parts.values(), as_they_are=reading.listed("label") == ["folder"])
    places = {parent: found[folder] for parent, folder in parts.items()}
    return [places[parent] for parent in parents]


def _gather(tables: list[Table], reading: Reading, classes: set[str]) -> _Told:
    told = _Told()
    every = [(table, find_roles(table, reading, classes)) for table in tables]
    every.sort(key=lambda pair: _is_trainval(pair[0]))  # it only fills what train and val leave
    has_sure_labels = any(roles.labels and roles.is_sure for _, roles in every)
    for table, roles in every:
        told.findings += roles.findings
        if roles.labels and (roles.is_sure or not has_sure_labels) and any(roles.labels.cells):
            told.source = told.source or roles
            _merge(told.labels, table, roles.labels.cells, "label")
            _note_missing_files(table, told)
        elif roles.doubt and (named := len(set(table.keys) - {None})) > told.unsettled:
            told.doubt = roles
            told.unsettled = named * roles.has_candidates
        own_split = table.split if len(tables) > 1 else None
        if roles.splits:
            told.has_split_column = True
            _merge(told.splits, table, [split or "" for split in roles.splits], "split")
        elif own_split and not _is_trainval(table):
            _merge(told.splits, table, [own_split] * len(table.keys), "split")
        elif own_split:
            told.splits = dict.fromkeys(filter(None, table.keys), own_split) | told.splits
        for signal, names in roles.groups.items():
            _merge(told.groups.setdefault(signal, {}), table, names, signal)
    return told


def _is_trainval(table: Table) -> bool:
    return "trainval" in Path(table.name).name.lower()


def _merge(known: dict[str, str], table: Table, cells: Sequence[str], what: str) -> None:
    slips = len(cells) // 100 if what == "split" else 0  # more mean that the tables are of different splits
    for row, (key, cell) in enumerate(zip(table.keys, cells, strict=True)):
        if key and (earlier := known.setdefault(key, cell)) != cell and identity(earlier) != identity(cell):
            if is_missing(earlier) or is_missing(cell):
                known[key] = earlier if is_missing(cell) else cell
            elif slips:
                slips -= 1
                known[key] = max(earlier, cell, key=("train", "validation", "test").index)  # it stays held out
            else:
                raise PlainnetError(
                    f"Line {table.first_line + row} of {table.name} lists {key} again, with the {what} {cell!r} "
                    f"and not {earlier!r}. Keep one, or give one table as DATA."
                )


def _note_missing_files(table: Table, told: _Told) -> None:
    paths = table.columns[table.path_column]
    for row in (row for row, key in enumerate(table.keys) if key is None):
        if paths[row] and paths[row] != table.headings[table.path_column] and not paths[row].startswith("#"):
            told.skipped.append(
                Skipped(paths[row], f"line {table.first_line + row} of {table.name} names it, but it is not there")
            )


def _tables_decide(told: _Told, keys: list[str], places: list[folders.Place], origin: Path) -> bool:
    """Whether the labels are the tables' and not the folders'. Where those two disagree, it is an error."""
    classes = {identity(place.names[0]) for place in set(places) if place.names and not place.stray}
    subjects = {name for names in told.groups.values() for name in names.values()}
    are_subjects = 2 * len(classes & subjects) > len(classes)
    are_numbered = len(classes) > _MOST_CLASS_FOLDERS_IN_DOUBT and all(map(_NUMBERED_THING.fullmatch, classes))
    are_classes = len(classes) > 1 and not (are_numbered or are_subjects or folders.doubt_about_classes(set(places)))
    if told.unsettled > len(told.labels) and (not are_classes or told.doubt.is_sure):
        raise PlainnetError(told.doubt.doubt)
    if told.source is None or told.source.labels is None or not are_classes:
        return told.source is not None

    pairs = Counter(
        (identity(place.names[0]), identity(label).strip(TAG_SEPARATOR))
        for key, place in zip(keys, places, strict=True)
        if place.names and not is_missing(label := told.labels.get(key, ""))
    )
    named, labelled = ({pair[side] for pair in pairs} for side in (0, 1))
    if not (wrong := [pair for pair in pairs if pair[0] != pair[1]]):
        told.notes.append(f"{told.source.labels.origin} agrees with the class folders")
        return pairs.total() < len(told.labels)  # it may leave some unlabelled
    if named.isdisjoint(labelled):
        if len(pairs) == len(named) == len(labelled) > 1:  # the same classes under other names, such as numbers
            return len(named) < len(classes) and told.source.is_sure
        if len(named) == 1 or len(pairs) == len(named) > _MOST_CLASS_FOLDERS_IN_DOUBT:
            return True
        if not told.source.is_sure or all(any(map(str.isdigit, name)) for name in named):
            return told.source.is_sure
    column = told.source.labels.headings[0].removeprefix("column ")
    raise PlainnetError(
        f"In {origin}, the folders and {told.source.labels.origin} disagree: an image in {wrong[0][0]!r} is labelled "
        f"{wrong[0][1]!r}. Say which is right with --label {column!r} or --label folder."
    )


def _labels_in_tables(
    told: _Told, keys: list[str], places: list[folders.Place], reading: Reading
) -> tuple[list[str], list[folders.Place], Labels]:
    """An image that no table names has its folder's class, if the tables know that class."""
    assert told.source and told.source.labels
    known = set(map(identity, set(told.labels.values())))
    foldered = {
        key: place.names[0] for key, place in zip(keys, places, strict=True) if place.names and key not in told.labels
    }
    is_class = not known.isdisjoint(map(identity, set(foldered.values())))
    labels = told.labels | (foldered if is_class else {})
    keys = list(dict.fromkeys([*labels, *keys]))
    return keys, _places(keys, reading), told.source.labels._replace(cells=[labels.get(key, "") for key in keys])


def _labels_in_paths(keys: list[str], places: list[folders.Place], reading: Reading, origin: str) -> Labels:
    if reading.label_pattern is not None:
        cells = matches(reading.label_pattern, keys)
        if not any(cells):
            raise PlainnetError(f"--label-pattern matches no path in {origin}. The first is {keys[0]}.")
    else:
        doubt = folders.doubt_about_classes(set(places))
        if doubt and (reading.label is None or "beside" in doubt):
            raise PlainnetError(f"In {origin}, {doubt}.")
        cells = [place.names[0] if place.names and not place.stray else "" for place in places]
        if not any(cells):
            raise PlainnetError(_why_unlabelled(keys, places, origin))
    taught = {identity(cell) for cell, place in zip(cells, places, strict=True) if place.split == "train"}
    tested = {identity(cell) for cell, place in zip(cells, places, strict=True) if place.split == "test"}
    if taught and taught.isdisjoint(tested) and (reading.label_pattern or len(tested) == 1):  # as in competitions
        cells = ["" if place.split == "test" else cell for cell, place in zip(cells, places, strict=True)]
    return Labels(cells, ("folder",), origin)


def _why_unlabelled(keys: list[str], places: list[folders.Place], origin: str) -> str:
    found = Counter(
        matches(_NAME_BEFORE_A_NUMBER, [k for k, place in zip(keys, places, strict=True) if place.split != "test"])
    )
    advice = "give --label-pattern with a bracket around the label, as in '([a-z]+)_'"
    if 1 < len(found) <= len(keys) / 3 and "" not in found:
        advice = f"use --label-pattern '{_NAME_BEFORE_A_NUMBER}', which gives: {abridged(sorted(found))}"
    return (
        f"In {origin}, {keys[0]} is not in a class folder, and no table labels it. "
        f"Give each class a folder, or list them in a table. If the labels are in the names, {advice}."
    )


def _assemble(
    keys: list[str], places: list[folders.Place], labels: Labels, told: _Told, finder: Finder, reading: Reading
) -> Listing:
    from_paths = labels.headings == ("folder",)
    splits = [told.splits.get(key) or place.split for key, place in zip(keys, places, strict=True)]
    declared = {split for split, cell in zip(splits, labels.cells, strict=True) if cell}
    if len(declared) < 2 and not told.has_split_column and (reading.label_pattern or not from_paths):
        splits = []  # a folder called train, beside unlabelled test images, declares nothing
    entries = Entries(
        images=finder.files(keys),
        paths=keys,
        labels=labels,
        from_paths=from_paths,
        splits=splits,
        places=places,
        groups={signal: [names.get(key, "") for key in keys] for signal, names in told.groups.items()},
        skipped=told.skipped,
        findings=told.findings,
        notes=told.notes if from_paths else [f"Labels: {abridged(labels.headings)} in {labels.origin}"],
    )
    return assemble(entries, reading)

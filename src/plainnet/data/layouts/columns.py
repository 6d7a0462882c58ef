"""Which columns of a table give the label, the split and the groups. Where two could, the user is asked."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from plainnet.data.dataset import Finding
from plainnet.data.known import bare
from plainnet.data.layouts.labels import TRUTHS, Labels, joined
from plainnet.data.layouts.lookup import has_image_suffix
from plainnet.data.layouts.table import TAG_SEPARATOR, Table, cell_text, check_text
from plainnet.data.names import SUBJECT, as_number, identity, is_missing, split_of, words
from plainnet.data.reading import Reading
from plainnet.errors import PlainnetError

_PLAINLY_THE_LABEL = ("label", "finelabel")
_LABEL_WORDS = "wnid|class|classification|category|target|label|species|diagnosis|dx|finding|tag|breed"
_LABEL_HEADING = re.compile(rf"({_LABEL_WORDS})(e?s)?(name|id|idx|index|labels?)?")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "usage", "dataset", "phase")
_IDENTIFIER = r"(id|uid|instanceuid|no|nr|num|number|name|code)"
_COARSE = re.compile(
    rf"(site|hospital|centre|center|clinic|institution|arm|cohort|batch|scanner|camera|group){_IDENTIFIER}?"
)
_QUOTED = re.compile("'([^']*)'|\"([^\"]*)\"")
_PRINTED_LIST = re.compile(rf"\[(?:(?:{_QUOTED.pattern})[, ]*)*\]")
FEWEST_GROUPS = 5


@dataclass
class Roles:
    labels: Labels | None = None
    is_sure: bool = False
    """Whether a heading or the user says that these are the labels."""
    doubt: str = ""
    """Why there are no labels."""
    has_candidates: bool = True
    splits: list[str | None] | None = None
    groups: dict[str, Sequence[str]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def find_roles(table: Table, reading: Reading, folder_names: Collection[str] = ()) -> Roles:
    """`folder_names` are the classes that the folders suggest."""
    roles = Roles()
    values = {index: set(cells) - {table.headings[index]} for index, cells in enumerate(table.columns)}
    free = {
        index: present
        for index, own in values.items()
        if index != table.path_column and (present := {cell for cell in own if not is_missing(cell)})
    }
    free = {index: own for index, own in free.items() if not all(map(has_image_suffix, own))}
    asked = [
        table.column(name) for name in reading.listed("label") if table.column(name) is not None or name != "folder"
    ]
    for index in [index for index in free if index not in asked]:
        if roles.splits is None and (splits := _as_splits(table, index, free[index], roles)):
            roles.splits = [splits.get(cell) for cell in table.columns[index]]
            del free[index]
    _find_groups(table, free, reading, roles, asked)
    if asked and None not in asked:
        roles.labels = _labels_in(table, [index for index in asked if index is not None])
        roles.is_sure = True
    elif asked:
        roles.doubt = (
            f"--label {','.join(reading.listed('label'))} is not a column of {table.name}. It has: {table.describe()}."
        )
    else:
        _find_labels(table, free, folder_names, roles)
    return roles


def _as_splits(table: Table, index: int, values: set[str], roles: Roles) -> dict[str, str]:
    """The split that each value stands for, or nothing if it is not such a column."""
    heading = table.headings[index]
    if len(values) > 50:
        return {}
    if (marked := split_of(heading)) and all(value.lower() in TRUTHS for value in values):  # such as is_valid
        others = "test" if marked == "train" else "train"
        return {value: marked if TRUTHS[value.lower()] else others for value in values}
    splits = {value: split for value in values if (split := split_of(value))}
    is_headed_so = bare(heading) in _SPLIT_HEADINGS
    if len(splits) == len(values) and (is_headed_so or len(set(splits.values())) > 1):
        return splits
    is_meant_so = "split" in words(heading) or (is_headed_so and splits) or bare(heading) == "partition"
    if is_meant_so and (odd := min(values - splits.keys(), default=None)):
        line = table.first_line + list(table.columns[index]).index(odd)
        if splits or bare(heading) == "split":
            raise PlainnetError(f"Line {line} of {table.name} has the split {odd!r}. Use train, val or test.")
        roles.findings.append(
            Finding("split", f"The column {heading!r} is not used: {odd!r} is not train, val or test.")
        )
    return {}


def _find_groups(
    table: Table, free: dict[int, set[str]], reading: Reading, roles: Roles, labels: Collection[int | None]
) -> None:
    """Takes those that name subjects out of `free`."""
    asked = {table.column(name) for name in reading.listed("group")}
    rows = len(table.columns[0])
    for index, values in list(free.items()):
        heading = bare(table.headings[index])
        is_subject = re.fullmatch(rf"{SUBJECT.pattern}s?{_IDENTIFIER}?", heading) is not None
        is_identifier = (
            is_subject
            or heading == "group"
            or words(table.headings[index])[-1:] in (["id"], ["uid"])
            or _look_like_ids(values)
        )
        is_coarse = _COARSE.fullmatch(heading) and (
            heading.removesuffix("id") != "group" or len(values) < FEWEST_GROUPS
        )
        if index not in asked and (index in labels or _LABEL_HEADING.fullmatch(heading) or not reading.finds_groups):
            continue
        is_fine = len(values) >= FEWEST_GROUPS and not is_coarse and len(free) > 1
        if index in asked or is_subject or (is_identifier and is_fine):
            if 1 < len(values) < rows or index in asked or (is_subject and len(values) > 1) or rows < 3:
                names = {
                    cell: "" if is_missing(cell) else identity(cell).casefold() for cell in set(table.columns[index])
                }
                roles.groups[heading or table.title(index)] = [names[cell] for cell in table.columns[index]]
            del free[index]
        elif is_coarse and len(values) > 1:
            advice = f"To test on others than were trained on, use --group {table.headings[index]!r}"
            roles.findings.append(
                Finding("possible group", f"{table.title(index)} has {len(values):,} values. {advice}.")
            )


def _look_like_ids(values: set[str]) -> bool:
    return len(values) >= 10 and all(re.fullmatch(r"(?!n\d{8})[A-Za-z_-]+\d[\d_-]*", value) for value in values)


def _find_labels(table: Table, free: dict[int, set[str]], folder_names: Collection[str], roles: Roles) -> None:
    headings = {index: bare(table.headings[index]) for index in free}
    named = [index for index in free if _LABEL_HEADING.fullmatch(headings[index])]
    named = [index for index in named if headings[index] in _PLAINLY_THE_LABEL] or named
    known = set(map(identity, folder_names))
    foldered = [index for index, own in free.items() if len(own) > 1 and known and known.issuperset(map(identity, own))]
    binary = [index for index, own in free.items() if all(identity(value).lower() in TRUTHS for value in own)]
    varied = [index for index, own in free.items() if _may_be_labels(own, len(table.columns[0]))]
    if not named and len(binary) > 1 and all(table.headings[index] for index in binary):
        indicators = _labels_in(table, binary)
        is_one_hot = all(cell.count(TAG_SEPARATOR) == 1 and len(cell) > 1 for cell in indicators.cells)
        if (is_one_hot and len(binary) > 2) or (set(varied) <= set(binary) and (is_one_hot or len(binary) > 2)):
            roles.labels = indicators
            roles.is_sure = is_one_hot
            return
    rivals = named or foldered or varied or list(free)[: len(free) == 1]
    if rivals and all(_same_partition(table.columns[rivals[0]], table.columns[index]) for index in rivals[1:]):
        # Of a name and its number, the wnid or else the name.
        best = min(rivals, key=lambda i: (headings[i] != "wnid", all(as_number(v) is not None for v in free[i])))
        roles.labels = _labels_in(table, [best])
        roles.is_sure = bool(named or foldered)
    elif rivals:
        roles.doubt = (
            f"Several columns of {table.name} could be the label: {table.describe()}. Choose with --label COLUMN."
        )
        roles.is_sure = bool(named)
    else:
        roles.has_candidates = False
        roles.doubt = f"{table.name} has no column of labels, only: {table.describe()}. Name one with --label COLUMN."


def _may_be_labels(values: set[str], rows: int) -> bool:
    """Not a constant, a row's number or free text."""
    if len(values) < rows - 1 or rows <= 3:
        return len(values) > 1
    numbers = np.array([as_number(value) for value in values], float)
    return not np.isnan(numbers).any() and np.ptp(numbers) != len(values) - 1


def _same_partition(first: Sequence[str], second: Sequence[str]) -> bool:
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _labels_in(table: Table, columns: list[int]) -> Labels:
    for column in columns:
        check_text(table, column)
    if len(columns) == 1:
        cells = table.columns[columns[0]]
        if all(_PRINTED_LIST.fullmatch(cell) for cell in cells if cell):  # as pandas writes a column of lists
            cells = [cell and cell_text([a or b for a, b in _QUOTED.findall(cell)]) for cell in cells]
        return Labels(cells, (table.title(columns[0]),), table.name)
    return joined([table.title(index) for index in columns], [table.columns[index] for index in columns], table.name)

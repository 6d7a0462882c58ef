"""Join each image's label, split and groups into a Listing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from plainnet.data.dataset import UNSPLIT, Finding, Listing, Sample, Skipped, finding, hashed_groups
from plainnet.data.layouts import folders
from plainnet.data.layouts.labels import Labels, interpret
from plainnet.data.names import identity
from plainnet.data.reading import Reading
from plainnet.errors import PlainnetError

_GROUPS_IN_NAMES = {
    "file name": re.compile(
        r"(?<![a-z])((?:patient|subject|participant|person|donor|animal|mouse)[ _-]?\d+)[^/]*$", re.I
    ),
    "Roboflow original": re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$"),
}


@dataclass(kw_only=True)
class Entries:
    """Each list has an item for each image."""

    images: Sequence[Sample]
    paths: Sequence[str]
    """Below DATA, or any other name for messages."""
    labels: Labels
    from_paths: bool = False
    splits: Sequence[str | None] | None = None
    places: Sequence[folders.Place] | None = None
    groups: dict[str, Sequence[str]] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def matches(pattern: str | re.Pattern[str], paths: Sequence[str]) -> list[str]:
    search = re.compile(pattern).search
    return [(found[1] or "") if (found := search(path)) else "" for path in paths]


def assemble(entries: Entries, reading: Reading) -> Listing:
    findings = list({each.message: each for each in entries.findings}.values())
    cells = entries.labels.cells
    declared = np.array([split or "" for split in entries.splits or [""] * len(cells)], "U10")
    names = {split for split, cell in zip(entries.splits or [], cells, strict=False) if split and cell}
    is_unused = (declared == "") & ("train" in names and len(names) > 1)  # else the rest is for training
    is_unused &= np.array(list(map(bool, cells)))
    if is_unused.any():
        cells = ["" if unused else cell for cell, unused in zip(cells, is_unused, strict=True)]
    meaning = interpret(entries.labels._replace(cells=cells), reading.task, entries.from_paths)
    for kind, what, is_so in (
        ("unlabelled", "Without a label, and so left out", (meaning.codes < 0) & ~is_unused),
        ("left out", "In none of the declared splits, and so left out", is_unused),
    ):
        if is_so.any():
            findings.append(finding(kind, what, [entries.paths[row] for row in np.flatnonzero(is_so).tolist()]))
    rows = np.flatnonzero(meaning.codes >= 0)
    declared = np.where(declared == "", "train" if names else UNSPLIT, declared)[rows]
    splits = {split: np.flatnonzero(declared == split) for split in dict.fromkeys(declared.tolist())}
    signals = _groups(entries, rows.tolist(), meaning.codes[rows].tolist(), reading, findings)
    groups = {signal: hashed_groups(signal, own) for signal, own in signals.items()}
    names_by_hash: dict[int, str] = {}
    for signal, own in signals.items():
        hashes, firsts = np.unique(groups[signal], return_index=True)
        names_by_hash.update(zip(hashes.tolist(), map(own.__getitem__, firsts.tolist()), strict=True))
    return Listing(
        classes=meaning.names,
        images=[entries.images[row] for row in rows.tolist()],
        labels=meaning.codes[rows].astype(np.int64),
        task=meaning.task,
        targets=None if meaning.targets is None else meaning.targets[rows],
        splits=splits,
        groups=groups,
        group_names=names_by_hash,
        skipped=entries.skipped,
        findings=findings,
        notes=[*entries.notes, *meaning.notes],
    )


def _groups(
    entries: Entries, rows: list[int], codes: list[int], reading: Reading, findings: list[Finding]
) -> dict[str, Sequence[str]]:
    """For these rows, whose classes are `codes`."""
    groups: dict[str, Sequence[str]] = {signal: [own[row] for row in rows] for signal, own in entries.groups.items()}
    paths = [entries.paths[row] for row in rows]
    asked = [name for name in reading.listed("group") if name != "none"]
    if entries.places and (reading.finds_groups or "folder" in asked):
        names, is_doubtful = folders.subjects([entries.places[row] for row in rows], codes, "folder" in asked)
        if not is_doubtful and len(set(names)) < len(names):
            groups["folder"] = names
        elif is_doubtful and any(names):
            advice = "If each is one subject, keep it on one side of the split with --group folder"
            findings.append(Finding("possible group", f"There are subfolders, such as {max(names)!r}. {advice}."))
    if entries.places and reading.finds_groups:
        some = paths[:: max(1, len(paths) // 1000)]
        for signal, pattern in _GROUPS_IN_NAMES.items():
            if any(matches(pattern, some)):
                names = list(map(identity, matches(pattern, paths)))
                # Where each subject is a class, as for faces, the point is to know them again.
                if len(set(names)) > len(set(codes)) and len(set(names)) < len(names):
                    groups[signal] = names
    if reading.group_pattern is not None:
        groups["pattern"] = matches(reading.group_pattern, paths)
        if not any(groups["pattern"]):
            raise PlainnetError(f"--group-pattern matches no path. The first is {entries.paths[0]}.")
    if len(asked) > len(entries.groups) + ("folder" in asked and "folder" in groups):
        raise PlainnetError(f"--group {','.join(asked)} names no column of a table, and no subfolders.")
    return groups

"""What a user says about DATA where its files leave something open. `--help` reads this, so it is light."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.options import Declared, option

KINDS_OF_TARGET = ("classes", "multilabel", "regression")


@dataclass(frozen=True, kw_only=True)
class Reading(Declared):
    label: str | int | Sequence[str | int] | None = option(
        "COLUMN[,...]", "Data: the label's column, by heading or number from 1; or `folder`."
    )
    path: str | int | None = option("COLUMN", "Data: the column that names the files.")
    images: str | os.PathLike[str] | None = option("FOLDER", "Data: where a table's files are, if not near it.")
    group: str | int | Sequence[str | int] | None = option(
        "COLUMN|folder|none", "Data: what else must stay on one side of a split."
    )
    label_pattern: str | None = option("REGEX", "Data: the label is the first bracket's match in each path.")
    group_pattern: str | None = option("REGEX", "Data: the group is the first bracket's match in each path.")
    task: str | None = option("NAME", "Data: classes, multilabel or regression, if the labels leave it open.")
    levels: tuple[float, ...] | None = option("LOW,HIGH", "Data: black and white, for images of more than 8 bits.")
    channels: tuple[int, ...] | None = option(
        "N,N,N", "Data: the bands to take as red, green and blue.", within=(1, 65_535)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.levels is not None and not (
            len(self.levels) == 2 and -math.inf < self.levels[0] < self.levels[1] < math.inf
        ):
            raise PlainnetError(f"levels must be black and then a larger white, not {self.levels}.")
        if self.channels is not None and not 1 <= len(self.channels) <= 3:
            raise PlainnetError(f"channels must be one, two or three bands, not {self.channels}.")
        if self.label is not None and self.label_pattern is not None:
            raise PlainnetError("--label and --label-pattern both say where the labels are. Leave one out.")
        for flag, pattern in (("label", self.label_pattern), ("group", self.group_pattern)):
            try:
                has_bracket = pattern is None or re.compile(pattern).groups
            except re.error as error:
                raise PlainnetError(f"--{flag}-pattern is not a regular expression: {error}.") from None
            if not has_bracket:
                raise PlainnetError(f"--{flag}-pattern needs a bracket around the {flag}, as in '([a-z]+)_'.")

    def reading(self) -> "Reading":
        """Without the other options of a subclass, and with a folder that can be found from anywhere."""
        images = None if self.images is None else os.path.abspath(user_path(self.images))  # noqa: PTH100
        return replace(Reading(**{name: getattr(self, name) for name in Reading.declarations()}), images=images)

    def listed(self, name: str) -> list[str]:
        """The columns that the option `label` or `group` gives."""
        value = getattr(self, name)
        parts = [] if value is None else value if isinstance(value, tuple) else str(value).split(",")
        return [str(part).strip() for part in parts]

    @property
    def finds_groups(self) -> bool:
        return "none" not in self.listed("group")

"""What a user's mistake raises."""

from collections.abc import Collection


class PlainnetError(ValueError):
    """A problem that the user can fix. The message names the cause and the cure."""


class NotFiniteError(PlainnetError):
    """A network has produced NaN or infinity."""


def check_choice(setting: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise PlainnetError(f"Unknown {setting} {value!r}. Choose from: {', '.join(choices)}.")

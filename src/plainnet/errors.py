"""What a user's mistake raises."""

from collections.abc import Collection


class PlainnetError(ValueError):
    """A problem that the user can fix. The message names the cause and the cure."""


class NotFiniteError(PlainnetError):
    """A network has produced NaN or infinity."""


class UnreadableImageError(PlainnetError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.name}: {self.reason}."


class ChangedImageError(UnreadableImageError):
    """It is no longer the image that was checked."""


class WriteError(PlainnetError):
    """The disk is full, or the place is read-only."""

    def __init__(self, path: object, strerror: str) -> None:
        super().__init__(path, strerror)
        self.path = path
        self.strerror = strerror

    def __str__(self) -> str:
        return f"Cannot write {self.path}: {self.strerror}."


class UnknownLevelsError(PlainnetError):
    """An image has more than 8 bits, and no rule says which of its values is white."""


def check_choice(setting: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise PlainnetError(f"Unknown {setting} {value!r}. Choose from: {', '.join(choices)}.")

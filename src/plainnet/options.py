"""An option is declared once, as a dataclass field. Its flag, keyword, check and saved value follow from that."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

from plainnet.arguments import as_type
from plainnet.errors import PlainnetError, check_choice

PRECISIONS = ("exact", "fast")


def option(
    metavar: str, help: str, default: Any = None, choices: Collection[Any] = (), within: tuple[float, ...] = ()
) -> Any:
    """`within` is the least and the greatest number allowed."""
    return field(default=default, metadata={"metavar": metavar, "help": help, "choices": choices, "within": within})


@dataclass(frozen=True, kw_only=True)
class Declared:
    def __post_init__(self) -> None:
        for name, declared in self.declarations().items():
            value = as_type(name, getattr(self, name), declared.type)
            object.__setattr__(self, name, tuple(value) if isinstance(value, list) else value)
            if value is not None:
                _check(name, value, declared.metadata["choices"], declared.metadata["within"])

    @classmethod
    def declarations(cls) -> dict[str, Field[Any]]:
        """The class's own options first, and then those that it inherits."""
        options = {each.name: each for each in fields(cls) if each.metadata}
        return {name: options[name] for base in cls.__mro__ for name in vars(base) if name in options}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        for name in keywords:
            check_choice("option", name, cls.declarations())
        return cls(**keywords)

    @classmethod
    def as_keywords[Function: Callable[..., Any]](cls, function: Function) -> Function:
        """Show the options in the signature of a function that takes them as `**options`."""
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type)
            for name, each in cls.declarations().items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=own + keywords)
        return function

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {
            name: value for name, own in self.declarations().items() if (value := getattr(self, name)) != own.default
        }


def _check(name: str, value: Any, choices: Collection[Any], within: tuple[float, ...]) -> None:
    if choices:
        check_choice(name, str(value), list(map(str, choices)))
    numbers = value if isinstance(value, tuple | list) else [value]
    if within and not all(within[0] <= number <= within[1] for number in numbers):
        kind = "a whole number" if isinstance(within[1], int) else "a number"
        raise PlainnetError(f"{name} must be {kind} from {within[0]:,} to {within[1]:,}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Runtime(Declared):
    """Where and how a job computes. `runtime.resolve` fills in what is left open."""

    device: str = option("NAME", "auto (a CUDA card that can work, else the CPU), cpu, cuda or mps (untested).", "auto")
    precision: str = option("NAME", "exact (float32) or fast (16 bits).", "exact", PRECISIONS)
    threads: int | None = option("N", "CPU threads. By default, the cores available.", within=(1, 1024))
    processes: int = 1
    """How many torchrun has started. `threads` is for each."""

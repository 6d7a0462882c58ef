"""Flags, made from the options that `plainnet.options.Declared` classes declare."""

import inspect
import re
from collections.abc import Callable
from dataclasses import Field, dataclass
from functools import wraps
from typing import Annotated, Any, get_args

from typer import Option

from plainnet.errors import PlainnetError, check_choice
from plainnet.options import Declared, option
from plainnet.training.config import Config

_SWITCHES = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Declared):
    """The keywords of `load`."""

    arch: str | None = option("NAME", "Checkpoint: its network, if shapes cannot tell.")
    classes: str | None = option("NAMES", "Checkpoint: a,b,c, or a .txt file, or a data set.")
    mean: tuple[float, ...] | None = option("R,G,B", "Checkpoint: the mean that it subtracts, in 0..1.")
    std: tuple[float, ...] | None = option("R,G,B", "Checkpoint: the deviation that it divides by.")
    bgr: bool | None = option("", "Checkpoint: it takes blue, green and red in 0..255, as Caffe's does.")
    key: str | None = option("NAME", "Checkpoint: which network, if it holds several.")


class Flags:
    """Marks a command's parameter as the keywords given for these options: all of the class's, unless named."""

    def __init__(self, declared: type[Declared], *names: str) -> None:
        self.options = {name: each for name, each in declared.declarations().items() if name in names or not names}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees a flag for each option, in the place of each parameter that `Flags` marks."""
    groups: dict[str, Flags] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(flags := get_args(parameter.annotation)[-1], Flags):
            groups[name] = flags
            parameters += map(_flag, flags.options.values())
        else:
            parameters.append(parameter)

    @wraps(command)
    def with_keywords(**given: Any) -> None:
        for name, flags in groups.items():
            texts = {each: given.pop(each.name) for each in flags.options.values()}
            given[name] = {each.name: from_text(each, text) for each, text in texts.items() if text is not None}
        command(**given)

    vars(with_keywords)["__signature__"] = inspect.Signature(
        [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    )
    return with_keywords


def _flag(declared: Field[Any]) -> inspect.Parameter:
    name = declared.name.replace("_", "-")
    is_switch = _holds(declared, bool)
    spelling = f"--{name}/--no-{name}" if is_switch and declared.default is None else f"--{name}"
    text = declared.metadata["help"] + (
        f"  [default: {declared.default}]" if declared.default not in (None, False) else ""
    )
    flag = Option(spelling, metavar=declared.metadata["metavar"] or None, help=text)
    annotation = Annotated[bool | None, flag] if is_switch else Annotated[str | None, flag]
    return inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _holds(declared: Field[Any], kind: type) -> bool:
    return kind in (declared.type, *get_args(declared.type))


def from_text(declared: Field[Any], text: str | bool) -> Any:
    flag = declared.name.replace("_", "-")
    if isinstance(text, bool) or _holds(declared, str):
        return text
    if _holds(declared, bool):
        check_choice(f"value for {flag}:", text.lower(), _SWITCHES)
        return _SWITCHES[text.lower()]
    if items := next(filter(None, map(get_args, get_args(declared.type))), None):
        return numbers(flag, text, items[0])
    try:
        return int(text) if _holds(declared, int) else float(text)
    except ValueError:
        raise PlainnetError(f"--{flag} takes a {'whole ' * _holds(declared, int)}number, not {text!r}.") from None


def numbers(flag: str, text: str, kind: type) -> tuple[Any, ...]:
    try:
        return () if text in ("", "none") else tuple(map(kind, re.split("[,:]", text)))
    except ValueError:
        raise PlainnetError(f"--{flag} takes numbers with commas between them, not {text!r}.") from None


def read_variation(vary: str) -> tuple[str, list[Any]]:
    """The setting and the values of `compare --vary`. None stands for the default."""
    flag, equals, texts = vary.removeprefix("--").partition("=")
    if not equals:
        raise PlainnetError(f"--vary takes SETTING=A,B, such as activation=relu,tanh, not {vary!r}.")
    check_choice("setting", setting := flag.replace("-", "_"), Config.declarations())
    unset = ("default",) if setting == "dense" else ("default", "none")
    declared = Config.declarations()[setting]
    return setting, [None if text in unset else from_text(declared, text) for text in map(str.strip, texts.split(","))]

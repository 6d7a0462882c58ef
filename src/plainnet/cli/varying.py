"""Read `compare`'s arguments with `train`'s own parser, so that every setting is spelt and checked the same way."""

from collections.abc import Sequence
from typing import Any

from plainnet.cli.options import training_keywords
from plainnet.errors import PlainnetError, check_choice

_SWITCHES = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
_NOT_SETTINGS = ("data", "out", "as_json")


def read_comparison(train: Any, vary: str, others: Sequence[str]) -> tuple[str, list[Any], dict[str, Any]]:
    """The setting, its values, and the other settings given, as keywords of `plainnet.train`."""

    def parse(*words: str) -> dict[str, Any]:
        return training_keywords(train.make_context("plainnet train", ["DATA", *words]).params)

    flag, equals, texts = vary.removeprefix("--").partition("=")
    if not equals:
        raise PlainnetError(f"--vary takes SETTING=A,B, such as activation=relu,tanh, not {vary!r}.")
    options = {option.name: option for option in train.params if option.name not in _NOT_SETTINGS}
    check_choice("setting", setting := flag.replace("-", "_"), options)
    values: list[Any] = []
    for text in map(str.strip, texts.split(",")):
        if text == "default" or (text == "none" and setting != "dense"):
            values.append(None)
        elif options[setting].is_flag:
            check_choice(f"value for {flag}:", text.lower(), _SWITCHES)
            values.append(_SWITCHES[text.lower()])
        else:
            text = text.replace(":", ",") if setting in ("dense", "scale") else text
            values.append(parse(f"{options[setting].opts[0]}={text}")[setting])
    defaults = parse()
    return setting, values, {name: value for name, value in parse(*others).items() if value != defaults.get(name)}

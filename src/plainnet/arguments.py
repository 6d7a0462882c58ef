"""Hold the arguments of public calls to their annotations, so that a wrong type is a PlainnetError."""

import inspect
import reprlib
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, Union, cast, get_args, get_origin

from plainnet.errors import PlainnetError

_WORDS = {"int": "a whole number", "float": "a number", "bool": "True or False", "str": "a string"}
_WORDS |= {"NoneType": "None", "PathLike": "a path", "Module": "a torch.nn.Module", "Mapping": "a dict"}
_LISTS = (Sequence, Iterable, list, tuple)


def type_checked[Function: Callable[..., Any]](*unchecked: str) -> Callable[[Function], Function]:
    """The `unchecked` parameters are left to the function."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            for name in call.arguments.keys() & function.__annotations__.keys() - set(unchecked):
                call.arguments[name] = as_type(name, call.arguments[name], function.__annotations__[name])
            return function(*call.args, **call.kwargs)

        return cast(Function, checked)

    return decorate


def as_type(name: str, value: Any, hint: Any) -> Any:
    """The value, with NumPy's and PyTorch's numbers and vectors made into Python's."""
    try:
        return _convert(value, hint)
    except TypeError:
        shown = "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
        raise PlainnetError(f"{name} must be {_describe(hint)}, not {shown}.") from None


def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    hint = hint.__bound__ if isinstance(hint, TypeVar) else hint
    origin = get_origin(hint) or hint
    return Union if origin is types.UnionType else origin, get_args(hint)


def _convert(value: Any, hint: Any) -> Any:
    kind, inner = _parts(hint)
    if kind is Any or (value is None and types.NoneType in inner):
        return value
    if kind is Union:
        if hasattr(value, "__next__"):  # each option gets to see all of it
            value = list(value)
        for option in inner:
            with suppress(TypeError):
                return _convert(value, option)
        raise TypeError
    if kind in (*_LISTS, int, float, bool) and getattr(value, "ndim", None) in (0, 1) and hasattr(value, "tolist"):
        value = value.tolist()
    if kind in _LISTS:
        is_list = isinstance(value, Collection) or hasattr(value, "__next__")
        if not is_list or isinstance(value, str | bytes | Mapping):
            raise TypeError
        return (tuple if isinstance(value, tuple) else list)(_convert(item, inner[0]) for item in value)
    if kind is Mapping and isinstance(value, Mapping):
        return {_convert(key, inner[0]): _convert(item, inner[1]) for key, item in value.items()}
    if kind is bool and (value is None or (isinstance(value, int) and value in (0, 1))):
        return bool(value)
    if not isinstance(value, int | float if kind is float else kind) or isinstance(value, bool):
        raise TypeError
    return value


def _describe(hint: Any) -> str:
    kind, inner = _parts(hint)
    if kind is Union:
        return " or ".join(dict.fromkeys(_describe(option) for option in inner if option is not types.NoneType))
    if kind in _LISTS:
        return "a list" if inner[0] is Any else f"a list in which each is {_describe(inner[0])}"
    return _WORDS.get(kind.__name__, f"a {kind.__name__}")

"""A module's proxy: another object on the very same attributes, whose calls go through the engine.

Sharing one `__dict__` is what keeps parameters, buffers, hooks and training mode the same on both sides, whatever
is edited later. A child reached through a proxy is a proxy too, if the kernels could take any of its layers.
"""

import logging
import operator
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from functools import cache, partial, update_wrapper
from inspect import isfunction, ismethod
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from plainnet.engine.executor import Executor, watcher
from plainnet.engine.patterns import acts_as, does_nothing, has_hooks, missing_from_pytorch
from plainnet.engine.worth import may_gain

_CALLS_BETWEEN_LOOKS = 200
_MOST_IDLE_INPUTS = 64


class _Children(MutableMapping[str, Any]):
    """The original's table of children, with each that may gain replaced by its proxy."""

    def __init__(self, original: nn.Module, executor: Executor) -> None:
        self.original = original
        self.executor = executor
        self.idle: dict[Hashable, int] = {}
        """Inputs for which the engine did nothing, and for how many more calls it will not look again."""
        self.wrapped = tuple(
            name
            for name, value in vars(original).items()
            if isfunction(value) and name != "forward" and isfunction(getattr(type(original), name, None))
        )
        """Methods that the original has replaced with wrappers of its own, as torchmetrics does with `update`."""
        self._stand_ins: dict[str, tuple[Any, Any]] = {}

    def __getitem__(self, name: str) -> Any:
        child: Any = self.original._modules[name]
        if (known := self._stand_ins.get(name)) is None or known[0] is not child:
            is_proxied = child is not None and not isinstance(child, Proxy) and may_gain(child)
            known = self._stand_ins[name] = child, make_proxy(child, self.executor) if is_proxied else child
        return known[1]

    def __setitem__(self, name: str, child: Any) -> None:
        self.original._modules[name] = self.unwrap(child)

    def __delitem__(self, name: str) -> None:
        del self.original._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.original._modules)

    def __len__(self) -> int:
        return len(self.original._modules)

    def unwrap(self, value: Any) -> Any:
        """Undo this table's own wrapping, so that rearranging children never puts a proxy inside the original."""
        return original_of(value) if isinstance(value, Proxy) and value._modules.executor is self.executor else value


class Proxy:
    """Mixed into the class of the original."""

    _proxy_children: _Children  # a slot, since the __dict__ is the original's

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code such as Sequential's slicing builds `type(self)(...)`. That gives the ordinary class."""
        return cls.original_class(*args, **kwargs)  # type: ignore[attr-defined]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A parametrisation derives a class from this and swaps it in, which must happen to the original."""
        return type(self._proxy_children.original)

    def _has_followed_class(self) -> bool:
        """Take on the original's class. False if that has not changed."""
        latest = _proxy_class(self.__class__, self._proxy_children.wrapped)
        if is_stale := type(self) is not latest:
            vars(object)["__class__"].__set__(self, latest)
        return is_stale

    @property
    def _modules(self) -> _Children:
        return self._proxy_children

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__["_modules"]:
            return self._proxy_children[name]
        return getattr(self, name) if self._has_followed_class() else super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_modules":
            value = {key: self._proxy_children.unwrap(child) for key, child in value.items()}
        setattr(self._proxy_children.original, name, self._proxy_children.unwrap(value))
        self._has_followed_class()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        children = self._proxy_children
        original = children.original
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        key = None
        if len(args) == 1 and type(x := args[0]) is torch.Tensor and x.is_cpu and x.ndim > 1 and not x.is_nested:
            key = x.shape, x.dtype, x.layout, torch.is_grad_enabled(), x.requires_grad
            if (left := children.idle.get(key, 0)) and watcher.get() is None:
                children.idle[key] = left - 1
                return original(*args, **kwargs)
        self._has_followed_class()
        # Hooks are handed the module that was called, and theirs is the original.
        call = original if has_hooks(original) else super().__call__  # type: ignore[misc]
        uses = children.executor.uses
        output = children.executor.call(original, call, *args, **kwargs)
        if key and uses == children.executor.uses and len(children.idle) < _MOST_IDLE_INPUTS:
            children.idle[key] = _CALLS_BETWEEN_LOOKS
        return output

    def __eq__(self, other: object) -> bool:
        """So that a table of layers, made from a proxy, finds the originals that hooks are handed."""
        return original_of(self) is original_of(other)

    def __hash__(self) -> int:
        return hash(self._proxy_children.original)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Code that surveys or edits layers meets the originals, so that even `type(layer) is nn.Conv2d` holds."""
        original = self._proxy_children.original
        return ((name, self if each is original else each) for name, each in original.named_modules(*args, **kwargs))

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        self._proxy_children.original.apply(fn)
        return self

    def train(self, mode: bool = True) -> Any:
        self._proxy_children.original.train(mode and not self._proxy_children.executor.frozen)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return make_proxy, (self._proxy_children.original, self._proxy_children.executor)


class _FusingSequential(nn.Sequential):
    _proxy_children: _Children

    def forward(self, input: Any) -> Any:
        places = list(_flatten(self._proxy_children))
        layers: list[Any] = [children.original._modules[name] for children, name in places]
        return self._proxy_children.executor.run_layers(layers, input, lambda index: operator.getitem(*places[index]))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return make_proxy(self._proxy_children.original[index], self._proxy_children.executor)  # type: ignore[index]
        return super().__getitem__(index)


def _flatten(children: _Children) -> Iterator[tuple[_Children, str]]:
    """Where each layer that does anything is, through nested Sequentials."""
    layer: Any
    for name, layer in children.original._modules.items():
        if acts_as(layer, nn.Sequential):
            inner = children[name]
            yield from _flatten(inner._modules if isinstance(inner, Proxy) else _Children(layer, children.executor))
        elif not does_nothing(layer):
            yield children, name


def _wrapped_method(name: str, proxy: Any) -> Any:
    """The wrapper's closure holds the original's method, which would pass the engine by. A copy holds the proxy's."""
    original = proxy._proxy_children.original
    if not isfunction(wrapper := getattr(original, name)):
        return wrapper

    def rebound(cell: CellType) -> CellType:
        held: Any = None if cell == CellType() else cell.cell_contents  # reading an empty one is an error
        is_own = ismethod(held) and held.__self__ is original
        return CellType(MethodType(held.__func__, proxy)) if is_own else cell

    closure = tuple(map(rebound, wrapper.__closure__ or ()))
    copy = FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure)
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return update_wrapper(copy, wrapper)


@cache
def _proxy_class(original_class: type, wrapped: tuple[str, ...]) -> type:
    bases: tuple[type, ...] = (Proxy, original_class)
    if issubclass(original_class, nn.Sequential):  # last, so that a subclass reaches it through super().forward
        bases = (Proxy, _FusingSequential) if original_class is nn.Sequential else (*bases, _FusingSequential)
    # So that `type(layer) == nn.Conv2d`, and tables of types, work on a proxy.
    equality = {"__eq__": lambda _, other: original_class == other, "__hash__": lambda _: hash(original_class)}
    metaclass = type("EqualToTheOriginal", (type(original_class),), equality)
    members: dict[str, Any] = {"__slots__": ("_proxy_children",), "original_class": original_class}
    members |= {name: property(partial(_wrapped_method, name)) for name in wrapped}
    return metaclass(original_class.__name__, bases, members)


def make_proxy(original: nn.Module, executor: Executor) -> nn.Module:
    if isinstance(original, torch.jit.ScriptModule):  # its state and its code are outside Python
        return original
    if not torch.compiler.is_compiling() and (problem := missing_from_pytorch(original)):
        _step_aside(problem)
        return original
    original_class: type = type(original)
    children = _Children(original, executor)
    proxy: nn.Module = object.__new__(_proxy_class(original_class, children.wrapped))
    object.__setattr__(proxy, "__dict__", original.__dict__)
    object.__setattr__(proxy, "_proxy_children", children)
    return proxy


@cache
def _step_aside(problem: str) -> None:
    advice = "Results are the same, but slower. Upgrade plainnet, or install an earlier PyTorch"
    logging.getLogger("plainnet").warning(
        "plainnet's kernels are off, as PyTorch %s has changed (%s). %s.", torch.__version__, problem, advice
    )


def original_of(module: Any) -> nn.Module:
    return module._proxy_children.original if isinstance(module, Proxy) else module

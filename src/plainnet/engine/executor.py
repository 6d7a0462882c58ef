"""Run layers on the kernels where they match, and on PyTorch where they do not."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from plainnet.engine.cpu.memory import Workspace
from plainnet.engine.patterns import Block, Step, is_plain, match_convolution, match_step, pytorch_is_watching
from plainnet.engine.strides import Layout, dense, is_dense, layout_after, works_channels_last

if TYPE_CHECKING:
    from plainnet.engine.cpu.convolution import PreparedFilters

_intercepting: ContextVar["Executor | None"] = ContextVar("intercepting", default=None)


class Executor:
    """What one accelerated module keeps between calls: spare buffers and, if it is frozen, prepared filters."""

    def __init__(self, frozen_weights: Iterable[Tensor] | None) -> None:
        self.frozen = frozen_weights is not None
        self._frozen_weights = {id(weight): weight for weight in frozen_weights or ()}
        self._prepared: dict[int, tuple[tuple[int, int], PreparedFilters]] = {}
        self._workspace = Workspace()

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (list(self._frozen_weights.values()) if self.frozen else None,)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call anyone's code, taking over the convolutions that it makes."""
        elsewhere = any(isinstance(argument, Tensor) and not argument.is_cpu for argument in args)
        if elsewhere or pytorch_is_watching() or _intercepting.get() is self:
            return function(*args, **kwargs)
        token = _intercepting.set(self)
        try:
            with _TakeConvolutions(self):
                return function(*args, **kwargs)
        finally:
            _intercepting.reset(token)

    def run_layers(self, layers: Sequence[nn.Module], x: Any) -> Any:
        """Apply `layers` in turn. Between matched steps, maps stay in the kernels' own layout."""
        while layers:
            with torch._C.DisableTorchFunction():
                steps, covered = _leading_steps(layers, x)
                if steps:
                    x = self.run_steps(steps, x)
            if not steps:
                x, covered = layers[0](x), 1
            layers = layers[covered:]
        return x

    def run_steps(self, steps: Sequence[Step], x: Tensor) -> Tensor:
        from plainnet.engine.cpu import block, neighbourhood, packing  # these compile, so not before they are needed

        layout = Layout(x.shape, x.stride())
        maps = packing.Pack.apply(x, dense(x.shape, works_channels_last(steps[0], layout)), self._workspace)
        for step in steps:
            if isinstance(step, Block):
                maps = block.run_block(maps, step, self._workspace, self._prepared_filters(step.weight))
            else:
                maps = neighbourhood.Neighbourhood.apply(maps, step, self._workspace)
            layout = layout_after(step, layout)
        return packing.Unpack.apply(maps, layout, self._workspace)

    def _prepared_filters(self, weight: Tensor) -> "PreparedFilters | None":
        if id(weight) not in self._frozen_weights:
            return None
        edition = (weight._version, weight.data_ptr())  # so that load_state_dict on a frozen module is seen
        if id(weight) not in self._prepared or self._prepared[id(weight)][0] != edition:
            self._prepared[id(weight)] = (edition, {})
        return self._prepared[id(weight)][1]


def _leading_steps(layers: Sequence[nn.Module], x: Any) -> tuple[list[Step], int]:
    """The steps that `layers` begins with, and how many layers they cover."""
    steps: list[Step] = []
    covered = 0
    if is_plain(x) and not pytorch_is_watching():
        layout = Layout(x.shape, x.stride())
        while covered < len(layers) and (match := match_step(layers[covered:], layout.shape, packed=bool(steps))):
            if not isinstance(match[0], Block) and not is_dense(layout):  # PyTorch would keep its odd strides
                break
            steps.append(match[0])
            covered, layout = covered + match[1], layout_after(match[0], layout)
    return steps, covered


class _TakeConvolutions(TorchFunctionMode):
    """Catches the convolutions that are not part of a fused block: hooked, subclassed or functional ones."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self.executor = executor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d and args and is_plain(args[0]) and not pytorch_is_watching():
            block = match_convolution(args[0].shape, *args[1:], **kwargs)
            if block is not None:
                return self.executor.run_steps([block], args[0])
        return func(*args, **kwargs)

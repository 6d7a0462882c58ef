"""Run layers on the kernels where they match, and on PyTorch where they do not."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from plainnet.engine import cuda, mps
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.patterns import (
    Convolution,
    Pooling,
    averages_nothing,
    covers_whole_map,
    has_old_backward_hooks,
    is_dense_layer,
    is_plain,
    leading_steps,
    match_convolution,
    match_pooling,
    pytorch_is_watching,
)
from plainnet.engine.snapshot import FrozenParameter, version_key
from plainnet.engine.steps import Step
from plainnet.engine.strides import Layout, contiguous, looks_channels_last

_TAKEN = (torch.conv2d, F.linear, F.adaptive_avg_pool2d, F.max_pool2d)
_FEWEST_STEPS_REPLAYED = 3
_MOST_REPLAYED = 1 << 20  # floats
_intercepting: ContextVar["Executor | None"] = ContextVar("intercepting", default=None)


class Executor:
    """What one accelerated module keeps between calls: spare buffers and, if it is frozen, prepared filters."""

    def __init__(self, frozen_weights: Iterable[Tensor] | None, precision: str) -> None:
        self.frozen = frozen_weights is not None
        self.precision = precision
        self._frozen_weights = {id(weight): weight for weight in frozen_weights or ()}
        for weight in self._frozen_weights.values():
            if type(weight) is nn.Parameter and weight.ndim > 1:
                weight.__class__ = FrozenParameter
        self._prepared: dict[int, tuple[Hashable, dict[Any, Any]]] = {}
        self._workspace = Workspace()
        self._replays: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (list(self._frozen_weights.values()) if self.frozen else None, self.precision)

    def call(self, original: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call anyone's code, taking over the layers that it runs. `function` stands in for `original`."""
        if pytorch_is_watching() or _intercepting.get() is self:
            return function(*args, **kwargs)
        devices = {value.device.type for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        if mps.DEVICE_TYPE in devices:
            with mps.Workarounds():
                return original(*args, **kwargs)
        if torch.is_grad_enabled() and has_old_backward_hooks(original):
            return original(*args, **kwargs)
        if devices - {"cpu"}:
            return function(*args, **kwargs)
        token = _intercepting.set(self)
        try:
            with _TakeLayers(self):
                return function(*args, **kwargs)
        finally:
            _intercepting.reset(token)

    def run_layers(self, layers: Sequence[nn.Module], x: Any) -> Any:
        """Apply `layers` in turn. Between matched steps, maps stay in the kernels' own layout."""
        while layers:
            if cuda.is_on_card(x):
                x, covered = cuda.run_leading(layers, x, self.precision)
            else:
                x, covered = self._run_leading(layers, x)
            layers = layers[covered:]
        return x

    def _run_leading(self, layers: Sequence[nn.Module], x: Any) -> tuple[Any, int]:
        """Run one or more of the first layers. Returns their output, and how many they were."""
        with torch._C.DisableTorchFunction():
            if is_plain(x) and x.ndim == 4 and not pytorch_is_watching():
                steps, covered, result = leading_steps(layers, x)
                if result is not None:
                    return self.run_steps(steps, x, result), covered
        return layers[0](x), 1

    def run_steps(self, steps: Sequence[Step], x: Tensor, result: Layout) -> Tensor:
        """`result` is the layout that PyTorch would give."""
        from plainnet.engine.cpu import packing, replay  # late, as Numba is slow to load

        workspace = self._workspace
        maps = steps[0].pack(x, workspace)

        def work(maps: Tensor, workspace: Workspace) -> Tensor:
            for step in steps:
                maps = step.run(maps, self._resources(step.weight, workspace))
            return maps

        if (key := self._replay_key(steps, maps)) is None:
            maps = work(maps, workspace)
        else:
            self._replays = self._replays or replay.Replays()
            maps = self._replays.run(key, maps, work, workspace)
        return packing.Unpack.apply(maps, result, workspace)

    def _replay_key(self, steps: Sequence[Step], maps: Tensor) -> Hashable | None:
        """For a long run of frozen steps on a small input, all that decides which kernels run."""
        if (
            not self.frozen
            or torch.is_grad_enabled()
            or len(steps) < _FEWEST_STEPS_REPLAYED
            or maps.numel() > _MOST_REPLAYED
        ):
            return None
        if not all(step.is_replayable() and (step.weight is None or self._is_frozen(step.weight)) for step in steps):
            return None
        return maps.shape, torch.get_num_threads(), *(step.version_key() for step in steps)

    def run_dense(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        from plainnet.engine.cpu.dense import run_dense

        y = run_dense(x.flatten(1), weight.flatten(1), bias, self._resources(weight, self._workspace))
        if x.ndim == 2:
            return y
        return y.as_strided(*contiguous((*y.shape, 1, 1), looks_channels_last(x.shape, x.stride())))

    def _is_frozen(self, weight: Tensor) -> bool:
        """One that is trained again is not, since fused optimisers leave its version alone."""
        return id(weight) in self._frozen_weights and not weight.requires_grad

    def _resources(self, weight: Tensor | None, workspace: Workspace) -> Resources:
        if weight is None or not self._is_frozen(weight):
            return Resources(workspace, self.precision, None)
        latest = version_key(weight)
        if id(weight) not in self._prepared or self._prepared[id(weight)][0] != latest:
            self._prepared[id(weight)] = (latest, {})
        return Resources(workspace, self.precision, self._prepared[id(weight)][1])


class _TakeLayers(TorchFunctionMode):
    """Catches dense layers, and the convolutions outside a fused block: hooked, subclassed or functional ones."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self.executor = executor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _TAKEN or not args or not is_plain(x := args[0]) or pytorch_is_watching():
            return func(*args, **kwargs)
        if func is F.adaptive_avg_pool2d and averages_nothing(*args, **kwargs):
            return x.clone(memory_format=torch.contiguous_format)
        if func is F.linear and x.ndim == 2 and is_dense_layer(*args, **kwargs):
            return self.executor.run_dense(*args, **kwargs)
        if func is F.max_pool2d and x.requires_grad and torch.is_grad_enabled():  # to find the ties that rounding broke
            layout = Layout(x.shape, x.stride())
            if (pool := match_pooling(x.shape, Pooling(*args[1:], **kwargs))) and pool.accepts(layout):
                return self.executor.run_steps([pool], x, pool.output_layout(layout))
        if func is torch.conv2d:
            call = Convolution(*args[1:], **kwargs)
            if covers_whole_map(x, call):
                return self.executor.run_dense(x, call.weight, call.bias)
            if block := match_convolution(x.shape, call):
                return self.executor.run_steps([block], x, block.output_layout(Layout(x.shape, x.stride())))
        return func(*args, **kwargs)

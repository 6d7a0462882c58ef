"""Run layers on the kernels where they match and gain, and on PyTorch where they do not."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from plainnet.engine import cuda, mps, worth
from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.patterns import (
    Convolution,
    Pooling,
    acts_as,
    averages_nothing,
    covers_whole_map,
    has_hooks,
    has_old_backward_hooks,
    is_dense_layer,
    is_plain,
    leading_steps,
    match_convolution,
    match_pooling,
    pytorch_is_watching,
)
from plainnet.engine.snapshot import FrozenParameter, version_key
from plainnet.engine.steps import Block, MaxPool, Step, uses_batch_statistics
from plainnet.engine.strides import Layout, contiguous, looks_channels_last

_TAKEN = (torch.conv2d, F.linear, F.adaptive_avg_pool2d, F.max_pool2d)
_FEWEST_STEPS_REPLAYED = 3
_MOST_REPLAYED = 1 << 20  # floats
_FEWEST_WIDE_VALUES = 1 << 19  # in one image's maps
_FEWEST_WIDE_PIXELS = 2048  # with fewer, a convolution's rounding would depend on how many images it takes at a time
_VALUES_AT_A_TIME = 1 << 23
_VALUES_PER_THREAD = 1 << 21
_NARROWING = 4
_CONVOLVED = "convolved by plainnet"
_MOST_LAYERS_BEFORE_A_POOL = 3
_running: ContextVar["Executor | None"] = ContextVar("running", default=None)
_intercepting: ContextVar["Executor | None"] = ContextVar("intercepting", default=None)
watcher: ContextVar[Callable[[Sequence[nn.Module | Tensor], bool], None] | None] = ContextVar("watcher", default=None)
"""Is told of the layers, or else the weights, that matched the kernels, and whether they were worth running there."""


class Executor:
    """What one accelerated module keeps between calls: spare buffers and, if it is frozen, prepared filters.

    One that `lends` returns channels-last maps in its own buffers, which must not be written to.
    """

    def __init__(self, frozen_weights: Iterable[Tensor] | None, precision: str, lends: bool = False) -> None:
        self.frozen = frozen_weights is not None
        self.precision = precision
        self.lends = lends
        self.workspace = Workspace()
        self.uses = 0
        """Grows whenever it does anything that the original would not."""
        self._frozen_weights = {id(weight): weight for weight in frozen_weights or ()}
        for weight in self._frozen_weights.values():
            if type(weight) is nn.Parameter and weight.ndim > 1:
                weight.__class__ = FrozenParameter
        self._prepared: dict[int, tuple[Hashable, dict[Any, Any]]] = {}
        self._replays: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (list(self._frozen_weights.values()) if self.frozen else None, self.precision, self.lends)

    def call(self, original: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call anyone's code, taking over the layers that it runs. `function` stands in for `original`."""
        if _running.get() is self:
            return self._take_layers(original, function, *args, **kwargs)
        if pytorch_is_watching():
            self.uses += 1  # it says nothing of other calls
            return function(*args, **kwargs)
        devices = {value.device.type for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        if mps.DEVICE_TYPE in devices:
            self.uses += 1
            with mps.Workarounds():
                return original(*args, **kwargs)
        if torch.is_grad_enabled() and has_old_backward_hooks(original):
            return original(*args, **kwargs)
        if devices - {"cpu"}:
            return function(*args, **kwargs)
        token = _running.set(self)
        try:
            with self.workspace.during_a_call():
                return self._take_layers(original, function, *args, **kwargs)
        finally:
            _running.reset(token)

    def _take_layers(self, original: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Watching every operation has a cost, so a mere container is left to its children's proxies.

        With gradients, though, a pool that it calls as a function must be caught, for the sake of its ties.
        """
        is_container = original._modules and not (original._parameters or original._buffers or has_hooks(original))
        is_left = is_container and (type(original) is nn.Sequential or not torch.is_grad_enabled())
        if _intercepting.get() is self or (is_left and "parametrizations" not in original._modules):
            return function(*args, **kwargs)
        token = _intercepting.set(self)
        try:
            with _TakeLayers(self, original):
                return function(*args, **kwargs)
        finally:
            _intercepting.reset(token)

    def run_layers(self, layers: Sequence[nn.Module], x: Any, alone: Callable[[int], nn.Module]) -> Any:
        """Apply `layers` in turn. `alone` gives what to call for the one at an index, if it is in no step.

        Between matched steps, maps stay in the kernels' own layout.
        """
        done = 0
        while done < len(layers):
            if cuda.is_on_card(x):
                self.uses += 1
                x, covered = cuda.run_leading(layers[done:], x, self.precision)
            else:
                x, covered = self._run_leading(layers[done:], x)
            x = x if covered else alone(done)(x)
            done += max(1, covered)
        return x

    def _run_leading(self, layers: Sequence[nn.Module], x: Any) -> tuple[Any, int]:
        """Run the first layers, if they match. Returns their output, and how many they were."""
        with torch._C.DisableTorchFunction():
            if not is_plain(x) or pytorch_is_watching():
                return x, 0
            dense: Any = layers[0]
            if x.ndim == 2 and acts_as(dense, nn.Linear) and is_dense_layer(x, dense.weight, dense.bias):
                y = self.take_dense(dense, x, dense.weight, dense.bias)
                return dense(x) if y is None else y, 1
            if x.ndim != 4:
                return x, 0
            steps, covered, result = leading_steps(layers, x)
            if result is not None and self.is_worth(steps, x, layers[:covered]):
                return self.run_steps(steps, x, result), covered
            for layer in layers[:covered]:  # stock layers, so no one else's code runs here
                x = layer(x)
            return x, covered

    def is_worth(self, steps: Sequence[Step], x: Tensor, owners: Sequence[nn.Module | Tensor]) -> bool:
        # Only the kernels' pool finds the ties that their convolutions' rounding broke.
        verdict = worth.gains(steps, x, not self.lends) or (isinstance(steps[0], MaxPool) and _was_convolved(x))
        if tell := watcher.get():
            tell(owners, verdict)
        return verdict

    def run_steps(self, steps: Sequence[Step], x: Tensor, result: Layout) -> Tensor:
        """`result` is the layout that PyTorch would give."""
        from plainnet.engine.cpu import packing, replay  # late, as Numba is slow to load

        self.uses += 1
        workspace = self.workspace
        if wide := _wide_start(steps, x):
            maps = self._depth_first(steps[: wide.steps], x, wide.images)
            steps = steps[wide.steps :]
        else:
            maps = steps[0].pack(x, workspace)
            if (key := self._replay_key(steps, maps)) is not None:
                self._replays = self._replays or replay.Replays()
                maps = self._replays.run(key, maps, partial(self._work, steps), workspace)
                return packing.Unpack.apply(maps, result, workspace)
        maps = self._work(steps, maps, workspace)
        if self.lends and maps.shape[3] == result.shape[1]:
            y = maps.permute(0, 3, 1, 2)
        else:
            y = packing.Unpack.apply(maps, result, workspace)
        if y.grad_fn is not None and isinstance(steps[-1], Block):
            y.grad_fn.metadata[_CONVOLVED] = True  # type: ignore[index]
        return y

    def _work(self, steps: Sequence[Step], maps: Tensor, workspace: Workspace) -> Tensor:
        from plainnet.engine.cpu.balance import even_blocks

        is_training = self.precision == "fast" and not self.frozen and torch.is_grad_enabled()
        even = even_blocks(steps, workspace) if is_training else ()
        for step in steps:
            maps = step.run(maps, self._resources(step.weight, workspace, even))
        return maps

    def _depth_first(self, steps: Sequence[Step], x: Tensor, images: int) -> Tensor:
        """A few images at a time, so that their wide maps reuse one stretch of memory, and stay near the processor."""
        whole: Any = None
        for first in range(0, len(x), images):
            maps = self._work(steps, steps[0].pack(x[first : first + images], self.workspace), self.workspace)
            whole = self.workspace.empty(len(x), *maps.shape[1:]) if whole is None else whole
            whole[first : first + images] = maps
        return whole

    def _replay_key(self, steps: Sequence[Step], maps: Tensor) -> Hashable | None:
        """For a long run of frozen steps on a small input, all that decides which kernels run."""
        if (
            not self.frozen
            or self.lends
            or torch.is_grad_enabled()
            or len(steps) < _FEWEST_STEPS_REPLAYED
            or maps.numel() > _MOST_REPLAYED
        ):
            return None
        if not all(step.is_replayable() and (step.weight is None or self._is_frozen(step.weight)) for step in steps):
            return None
        return maps.shape, torch.get_num_threads(), *(step.version_key() for step in steps)

    def take_dense(self, owner: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """None if PyTorch would be quicker."""
        verdict = worth.dense_gains(x, weight, self.frozen)
        self.uses += worth.depends_on_zeros(x, weight)  # then it says nothing of other inputs of this shape
        if tell := watcher.get():
            tell([owner, weight], verdict)
        return self.run_dense(x, weight, bias) if verdict else None

    def run_dense(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        from plainnet.engine.cpu.dense import run_dense

        self.uses += 1
        y = run_dense(x.flatten(1), weight.flatten(1), bias, self._resources(weight, self.workspace))
        if x.ndim == 2:
            return y
        return y.as_strided(*contiguous((*y.shape, 1, 1), looks_channels_last(x.shape, x.stride())))

    def _is_frozen(self, weight: Tensor) -> bool:
        """One that is trained again is not, since fused optimisers leave its version alone."""
        return id(weight) in self._frozen_weights and not weight.requires_grad

    def _resources(self, weight: Tensor | None, workspace: Workspace, even: Any = ()) -> Resources:
        if weight is None or not self._is_frozen(weight):
            return Resources(workspace, self.precision, None, even)
        latest = version_key(weight)
        if id(weight) not in self._prepared or self._prepared[id(weight)][0] != latest:
            self._prepared[id(weight)] = (latest, {})
        return Resources(workspace, self.precision, self._prepared[id(weight)][1])


class _WideStart(NamedTuple):
    steps: int
    images: int
    """To take at a time."""


def _wide_start(steps: Sequence[Step], x: Tensor) -> _WideStart | None:
    """The steps after which wide maps have become narrow, if images are independent and no gradient is kept."""
    if x.shape[0] == 1 or torch.is_grad_enabled():
        return None
    layout = Layout(x.shape, x.stride())
    widest = narrowed = 0
    for count, step in enumerate(steps, 1):
        if isinstance(step, Block):
            pixels = math.prod(step.convolved_shape(layout.shape)[2:])
            if pixels < _FEWEST_WIDE_PIXELS or uses_batch_statistics(step.norm):
                break
        layout = step.output_layout(layout)
        values = math.prod(layout.shape[1:])
        widest = max(widest, values)
        narrowed = count if widest >= max(_FEWEST_WIDE_VALUES, values * _NARROWING) else narrowed
    images = max(_VALUES_AT_A_TIME, _VALUES_PER_THREAD * torch.get_num_threads()) // max(1, widest) or 1
    return _WideStart(narrowed, images) if narrowed and images < x.shape[0] else None


def _was_convolved(x: Tensor) -> bool:
    """Whether a gradient will pass from `x` to one of the kernels' convolutions, through at most a norm and a ReLU."""
    node: Any = x.grad_fn if torch.is_grad_enabled() else None
    for _ in range(_MOST_LAYERS_BEFORE_A_POOL):
        if node is None or _CONVOLVED in node.metadata:
            return node is not None
        node = node.next_functions[0][0] if node.next_functions else None
    return False


class _TakeLayers(TorchFunctionMode):
    """Catches dense layers, and the convolutions and pools outside a fused run: lone, hooked or functional ones."""

    def __init__(self, executor: Executor, owner: nn.Module) -> None:
        super().__init__()
        self.executor = executor
        self.owner = owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _TAKEN or not args or not is_plain(x := args[0]) or pytorch_is_watching():
            return func(*args, **kwargs)
        if func is F.adaptive_avg_pool2d and averages_nothing(*args, **kwargs):
            self.executor.uses += 1
            is_channels_last = looks_channels_last(x.shape, x.stride())
            return x.clone(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)
        if func is F.linear and x.ndim == 2 and is_dense_layer(*args, **kwargs):
            taken = self.executor.take_dense(self.owner, *args, **kwargs)
        elif func is F.max_pool2d:
            taken = self._step(match_pooling(x.shape, Pooling(*args[1:], **kwargs)), x)
        elif func is not torch.conv2d:
            taken = None
        elif covers_whole_map(x, call := Convolution(*args[1:], **kwargs)):
            taken = self.executor.take_dense(self.owner, x, call.weight, call.bias)
        else:
            taken = self._step(match_convolution(x.shape, call), x)
        return func(*args, **kwargs) if taken is None else taken

    def _step(self, step: Step | None, x: Tensor) -> Tensor | None:
        layout = Layout(x.shape, x.stride())
        if step is None or not step.accepts(layout):
            return None
        owners: list[Any] = [self.owner] if step.weight is None else [self.owner, step.weight]
        is_worth = self.executor.is_worth([step], x, owners)
        return self.executor.run_steps([step], x, step.output_layout(layout)) if is_worth else None

"""What the kernels can run. Each step knows its output's shape and strides, and how to run itself.

The kernels are imported only when a step runs, as Numba is slow to load.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.nn import functional as F

from plainnet.engine.cpu.memory import Resources, Workspace
from plainnet.engine.snapshot import version_key
from plainnet.engine.strides import Layout, contiguous, copied, is_contiguous, looks_channels_last
from plainnet.kernels.constants import LINEAR, RELU, TANH


def uses_batch_statistics(norm: nn.BatchNorm2d | None) -> bool:
    return norm is not None and (norm.training or norm.running_mean is None)


class Step(ABC):
    weight: Tensor | None

    @abstractmethod
    def output_layout(self, source: Layout) -> Layout:
        """The shape and the strides that PyTorch would give."""

    @abstractmethod
    def run(self, maps: Tensor, resources: Resources) -> Tensor:
        """From and to the CPU kernels' own layout."""

    def accepts(self, source: Layout) -> bool:
        return is_contiguous(source)  # PyTorch would keep odd strides

    def works_channels_last(self, source: Layout) -> bool:
        return looks_channels_last(*source)

    def pack(self, x: Tensor, workspace: Workspace) -> Tensor:
        """`x` in the kernels' layout, for a run of steps that begins with this one."""
        from plainnet.engine.cpu import packing

        return packing.pack(x, self.works_channels_last(Layout(x.shape, x.stride())), workspace)

    def is_replayable(self) -> bool:
        """Whether, given frozen weights, it does nothing but launch kernels."""
        return True

    def version_key(self) -> Hashable:
        """Changes with the step's settings, and when any of its tensors is replaced or edited."""
        return self


@dataclass(frozen=True)
class ResponseNorm(Step):
    """Local response normalisation with the usual power of 0.75."""

    size: int
    alpha: float
    k: float
    weight = None

    def output_layout(self, source: Layout) -> Layout:
        return contiguous(source.shape, self.works_channels_last(source))

    def run(self, maps: Tensor, resources: Resources) -> Tensor:
        from plainnet.engine.cpu import neighbourhood

        return neighbourhood.Neighbourhood.apply(maps, neighbourhood.normalise, self, resources)

    def in_pytorch(self, x: Tensor) -> Tensor:
        return F.local_response_norm(x, self.size, self.alpha, k=self.k)


@dataclass(frozen=True)
class MaxPool(Step):
    side: int
    stride: int
    padding: int
    weight = None

    def side_after(self, side: int) -> int:
        return (side + 2 * self.padding - self.side) // self.stride + 1

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[:2], *map(self.side_after, shape[2:])

    def output_layout(self, source: Layout) -> Layout:
        return contiguous(self.output_shape(source.shape), self.works_channels_last(source))

    def run(self, maps: Tensor, resources: Resources) -> Tensor:
        from plainnet.engine.cpu import neighbourhood

        return neighbourhood.Neighbourhood.apply(maps, neighbourhood.pool, self, resources)

    def in_pytorch(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, self.side, self.stride, self.padding)


HALVING = MaxPool(2, 2, 0)


@dataclass(frozen=True)
class Block(Step):
    """A convolution, then optionally batch norm, ReLU or tanh, and a 2x2 max pool."""

    weight: Tensor
    bias: Tensor | None
    padding: int
    stride: int = 1
    groups: int = 1
    norm: nn.BatchNorm2d | None = None
    activation: int = LINEAR
    pool: bool = False
    activation_copies: bool = False
    activation_follows_pool: bool = False
    """The two commute, so these change nothing but strides."""

    def convolved_shape(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        images, _, height, width = shape
        filters, _, taps, _ = self.weight.shape
        spare = 2 * self.padding - taps
        return images, filters, (height + spare) // self.stride + 1, (width + spare) // self.stride + 1

    def output_layout(self, source: Layout) -> Layout:
        layout = contiguous(self.convolved_shape(source.shape), self.works_channels_last(source))
        if self.norm is not None or (self.activation_copies and not self.activation_follows_pool):
            layout = copied(layout)
        if self.pool:
            layout = HALVING.output_layout(layout)
        return copied(layout) if self.activation_copies and self.activation_follows_pool else layout

    def run(self, maps: Tensor, resources: Resources) -> Tensor:
        from plainnet.engine.cpu import block

        return block.run_block(maps, self.folded(), resources)

    def parameters(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The convolution's weight and bias, and the norm's gain and shift."""
        gain, shift = (None, None) if self.norm is None else (self.norm.weight, self.norm.bias)
        return self.weight, self.bias, gain, shift

    def in_pytorch(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gain: Tensor | None,
        shift: Tensor | None,
        stored: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """With these `parameters`. The norm takes the `stored` mean and inverse deviation, or else the batch's."""
        bias = None if bias is None else bias.to(x.dtype)
        y = F.conv2d(x, weight.to(x.dtype), bias, self.stride, self.padding, 1, self.groups)
        if self.norm is not None:
            mean = None if stored is None else stored[0].float()
            variance = None if stored is None else (stored[1] ** -2 - self.norm.eps).float()
            y = F.batch_norm(y, mean, variance, gain, shift, training=stored is None, eps=self.norm.eps)
        y = y.relu() if self.activation == RELU else y.tanh() if self.activation == TANH else y
        return F.max_pool2d(y, 2) if self.pool else y

    def folded(self) -> "Block":
        """The 3x3 block that does what a strided one does, once each square of the stride has become channels."""
        if self.stride == 1:
            return self
        spare = 3 * self.stride - self.weight.shape[2]
        weight = F.pixel_unshuffle(F.pad(self.weight, (0, spare, 0, spare)), self.stride)
        return replace(self, weight=weight, padding=0, stride=1)

    def accepts(self, source: Layout) -> bool:
        return True

    def works_channels_last(self, source: Layout) -> bool:
        return looks_channels_last(self.weight.shape, self.weight.stride()) or looks_channels_last(*source)

    def pack(self, x: Tensor, workspace: Workspace) -> Tensor:
        from plainnet.engine.cpu import packing

        return packing.Fold.apply(x, self, workspace) if self.stride > 1 else super().pack(x, workspace)

    def is_replayable(self) -> bool:
        are_in_place = all(vector is None or vector.is_contiguous() for vector in self.parameters()[1:])
        return are_in_place and not uses_batch_statistics(self.norm)

    def version_key(self) -> Hashable:
        """The kernels read vectors afresh at each call, so only their places count."""
        norm = self.norm
        vectors = (
            (self.bias,) if norm is None else (self.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var)
        )
        settings = self.padding, self.stride, self.groups, self.activation, self.pool, norm and norm.eps
        return *settings, version_key(self.weight), *(vector is not None and vector.data_ptr() for vector in vectors)

"""Train a standard network so that it answers an image and its mirror image alike (after Cohen and Welling, 2016).

Every filter has a twin that is its mirror image. Mirroring the input then only mirrors the maps and swaps twin
channels, which the head weighs equally. So each step learns from both sides of its images at the cost of one.
"""

import torch
from torch import Tensor, nn

from plainnet.nets.architectures import Architecture, Pool
from plainnet.nets.network import Network


def can_be_symmetric(architecture: Architecture) -> bool:
    """Pools must tile each map, or they favour one side. LRN mixes neighbouring channels, which twins swap."""
    return (
        architecture.family == "vgg"
        and architecture.batch_norm
        and not architecture.dense
        and architecture.head == "dense"
        and architecture.final_side == 1
        and not any(conv.lrn or conv.filters % 2 for conv in architecture.convs)
        and all(stage.pool == Pool(2) for stage in architecture.stages)
        and architecture.size % 2 ** len(architecture.stages) == 0
    )


class Twins:
    """Channels pair off with their neighbours in every layer, but for those whose first filter is its own twin."""

    def __init__(self, net: Network) -> None:
        weights = [layer.weight for layer in net.weighted_layers().values()]
        norms = [norm.state_dict(keep_vars=True) for norm in net.layers(nn.BatchNorm2d).values()]
        first = weights[0]
        head = weights[-1]
        channels = torch.arange(max(weight.shape[1] for weight in weights), device=first.device)
        twins = channels ^ 1
        own = (first == first.flip(-1)).flatten(1).all(1).nonzero()[:, 0]
        twins[own] = own

        # For each tensor as a matrix: the row and the column that each entry has in the network's mirror image.
        self._places: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for tensor in weights + [tensor for norm in norms for tensor in norm.values() if tensor.ndim]:
            rows = torch.arange(len(head), device=first.device) if tensor is head else twins[: len(tensor)]
            columns = torch.arange(tensor[0].numel(), device=first.device).view(tensor.shape[1:])
            if tensor.ndim > 1 and tensor is not first:
                columns = columns[twins[: len(columns)]]
            self._places[tensor] = rows, (columns.flip(-1) if tensor.ndim == 4 else columns).flatten()
        self._spares = [first.new_empty(max(map(Tensor.numel, weights))) for _ in range(2 * first.is_cpu)]

    def share_gradients(self) -> None:
        """Leave each gradient as that of the batch together with its mirror image."""
        for tensor, places in self._places.items():
            if tensor.grad is not None:
                self._average(tensor.grad, *places)

    def tie(self) -> None:
        """Make twins exactly equal. Rounding parts their weights a little, and batches their running statistics."""
        for tensor, places in self._places.items():
            self._average(tensor, *places)

    @torch.no_grad()
    def _average(self, tensor: Tensor, rows: Tensor, columns: Tensor) -> None:
        matrix = tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]
        if tensor.is_cpu:  # where fresh memory would cost more than the work
            swapped, mirrored = (spare[: tensor.numel()].view(matrix.shape) for spare in self._spares)
            torch.index_select(matrix, 0, rows, out=swapped)
            torch.index_select(swapped, 1, columns, out=mirrored)
        else:
            mirrored = matrix[rows[:, None], columns]
        tensor.add_(mirrored.view(tensor.shape)).mul_(0.5)

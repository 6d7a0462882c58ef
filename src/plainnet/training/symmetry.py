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


class Halves:
    """In sums and differences of twins, a layer's filters are two blocks on a diagonal, each of half the side.

    That is a rotation, so orthogonalising the blocks gives the same result, for a quarter of the work.
    """

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        """Each row's twin, and each column's."""
        row_pairs, row_lengths = _pairs(rows)
        column_pairs, column_lengths = _pairs(columns)
        # (4, row pairs, column pairs): the places of the four entries that two pairs have in common
        corners = row_pairs[[0, 0, 1, 1], :, None] * len(columns) + column_pairs[[0, 1, 1, 0], None]
        self._corners = corners.flatten().int()
        self._lengths = row_lengths[:, None] * column_lengths
        sources = torch.arange(corners[:2].numel(), dtype=torch.int32, device=rows.device)
        self._sources = sources.new_empty(len(rows) * len(columns))
        self._sources[corners.flatten()] = sources.repeat(2)

    def split(self, filters: Tensor) -> Tensor:
        """A stack of layers to (layers, 2, rows, columns). What twins do not share is dropped."""
        corners = _take(filters, self._corners).view(-1, 2, 2, *self._lengths.shape)
        return _sum_and_difference(corners[:, 0].add_(corners[:, 1])).mul_(self._lengths / 4)

    def join(self, blocks: Tensor) -> Tensor:
        """Back to (layers, weights)."""
        return _take(_sum_and_difference(blocks).div_(self._lengths), self._sources)


def _pairs(twins: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair once, as (2, pairs), and the length of a vector that is 1 at its members."""
    firsts = (twins >= torch.arange(len(twins), device=twins.device)).nonzero()[:, 0]
    return torch.stack([firsts, twins[firsts]]), (1 + (twins[firsts] != firsts)).sqrt()


def _take(stack: Tensor, places: Tensor) -> Tensor:
    return stack.flatten(1).squeeze(0).index_select(-1, places).view(len(stack), -1)


def _sum_and_difference(pairs: Tensor) -> Tensor:
    """Along the second axis."""
    both = pairs.new_empty(pairs.shape)
    torch.add(pairs[:, 0], pairs[:, 1], out=both[:, 0])
    torch.sub(pairs[:, 0], pairs[:, 1], out=both[:, 1])
    return both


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
        self._halves: dict[torch.Size, Halves] = {}

    def halves(self, filters: Tensor) -> Halves:
        if filters.shape not in self._halves:
            self._halves[filters.shape] = Halves(*self._places[filters])
        return self._halves[filters.shape]

    def share_gradients(self) -> None:
        """Leave each gradient as that of the batch together with its mirror image. Muon does so for the filters."""
        for tensor, places in self._places.items():
            if tensor.grad is not None and tensor.ndim < 4:
                self._average(tensor.grad, *places)

    def tie(self) -> None:
        """Make twins exactly equal. Rounding parts their weights a little, and batches their running statistics."""
        for tensor, places in self._places.items():
            self._average(tensor, *places)

    @torch.no_grad()
    def _average(self, tensor: Tensor, rows: Tensor, columns: Tensor) -> None:
        matrix = tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]
        tensor.add_(matrix[rows[:, None], columns].view(tensor.shape)).mul_(0.5)

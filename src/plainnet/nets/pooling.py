"""The pooled head, which stands in for the papers' dense layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SOFTENING = 0.01  # keeps the square root's slope finite at zero
SHORTEST = 1e-6


class StagePool(nn.Module):
    """The mean and the maximum of each map of the last `stages`, and the means of the very last on a `grid`.

    Each of those blocks gets a square root and unit length, so that no strong filter or stage outweighs the rest.
    """

    def __init__(self, stages: int, grid: int) -> None:
        super().__init__()
        self.stages = stages
        self.grid = grid

    def forward(self, *maps: Tensor) -> Tensor:
        blocks = [block for x in maps for block in (x.mean((2, 3)), x.amax((2, 3)))]
        blocks.append(F.adaptive_avg_pool2d(maps[-1], self.grid).flatten(1))
        roots = [block * (block.abs() + SOFTENING).rsqrt() for block in blocks]
        return torch.cat([F.normalize(root, eps=SHORTEST) for root in roots], 1)

    def extra_repr(self) -> str:
        return f"stages={self.stages}, grid={self.grid}"

"""Fast convolution as algebra.

A scheme computes a tile Y of the output from a patch X of the input and a 3x3 filter W:

    Y = A^T [(G W G^T) * (B^T X B)] A

The product * is element by element. Summed over channels, it is one matrix product at each position of the grid.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval


@dataclass(frozen=True)
class Scheme:
    input: np.ndarray
    """B^T, (points, patch side)."""
    filter: np.ndarray
    """G, (points, 3)."""
    output: np.ndarray
    """A^T, (tile side, points)."""
    built_in_padding: int = 0
    """Zero borders that the matrices account for, so that the patch need not hold them."""


def interpolating_scheme(points: list[float]) -> Scheme:
    """Winograd's F(m, 3), which evaluates polynomials at m + 1 finite points and at infinity."""
    tile_side = len(points) - 1
    bases = [polyfromroots([other for other in points if other != point]) for point in points]
    filter_rows = [point ** np.arange(3) / polyval(point, basis) for point, basis in zip(points, bases, strict=True)]
    return Scheme(
        input=np.array([*(np.append(basis, 0) for basis in bases), polyfromroots(points)]),
        filter=np.array([*filter_rows, [0, 0, 1]]),
        output=np.array([*(point ** np.arange(tile_side) for point in points), np.eye(tile_side)[-1]]).T,
    )


# 36 products for 4x4 outputs, where the definition takes 144. These points round less than the usual 0, 1 and 2.
FOUR_BY_FOUR = interpolating_scheme([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])

# On a padded map of side 2, each axis is a 2x2 Toeplitz matrix, which takes three products: 9 for the whole map.
WHOLE_TWO_BY_TWO = Scheme(
    input=np.array([[1, 1], [0, 1], [1, 0]]),
    filter=np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]]),
    output=np.array([[1, 1, 0], [1, 0, 1]]),
    built_in_padding=1,
)

SCHEMES = (FOUR_BY_FOUR, WHOLE_TWO_BY_TWO)


def choose_scheme(height: int, width: int, padding: int) -> int:
    """The index in SCHEMES for an input map of this size."""
    return 1 if padding == 1 and max(height, width) <= 2 else 0

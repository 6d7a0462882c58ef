"""Fast convolution as algebra.

A scheme computes a tile Y of the output from a patch X of the input and a filter W:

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
    """G, (points, taps)."""
    output: np.ndarray
    """A^T, (tile side, points)."""
    built_in_padding: int = 0
    """Zero borders that the matrices account for, so that the patch need not hold them."""

    def products(self, height: int, width: int) -> int:
        """For an output of this size, and one pair of channels."""
        side, points = self.output.shape
        return -(-height // side) * -(-width // side) * points**2


def interpolating_scheme(points: list[float], taps: int) -> Scheme:
    """Winograd's F(m, taps), which evaluates polynomials at m + taps - 2 finite points and at infinity."""
    tile_side = len(points) + 2 - taps
    bases = [polyfromroots([other for other in points if other != point]) for point in points]
    filter_rows = [point ** np.arange(taps) / polyval(point, basis) for point, basis in zip(points, bases, strict=True)]
    return Scheme(
        input=np.array([*(np.append(basis, 0) for basis in bases), polyfromroots(points)]),
        filter=np.array([*filter_rows, np.eye(taps)[-1]]),
        output=np.array([*(point ** np.arange(tile_side) for point in points), np.eye(tile_side)[-1]]).T,
    )


# Of the simple fractions, these points round least. They magnify rounding 5, 10 and 20 times.
_SIX_POINTS = [0, 2 / 3, -2 / 3, 3 / 2, -3 / 2]
_SEVEN_POINTS = [1 / 4, -1 / 4, 4 / 5, -4 / 5, 5 / 3, -5 / 3]
_EIGHT_POINTS = [0, 1 / 2, -1 / 2, 1, -1, 2, -2]

SCHEMES = (
    interpolating_scheme(_SIX_POINTS, 3),  # 36 products for 4x4 outputs, where the definition takes 144
    # On a padded map of side 2, each axis is a 2x2 Toeplitz matrix, which takes three products: 9 for the whole map.
    Scheme(
        input=np.array([[1, 1], [0, 1], [1, 0]]),
        filter=np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]]),
        output=np.array([[1, 1, 0], [1, 0, 1]]),
        built_in_padding=1,
    ),
    interpolating_scheme(_SEVEN_POINTS, 3),  # 5x5 outputs, which suit AlexNet's maps of 13 and VGG's of 14
    interpolating_scheme(_EIGHT_POINTS, 3),  # 6x6 outputs
    interpolating_scheme(_EIGHT_POINTS, 5),  # 64 products for 4x4 outputs of a 5x5 filter, in place of 400
)
USUAL, WHOLE_MAP, FIVE_WIDE, SIX_WIDE, FIVE_TAPS = range(len(SCHEMES))

_FEWEST_PIXELS_FOR_WIDE_TILES = 1500  # with fewer, their larger filters cost more than they save
_SMALLEST_SIDE_FOR_SIX = 50
_WORTHWHILE = 0.85


def choose_scheme(images: int, height: int, width: int, taps: int, padding: int, pooled: bool, roomy: bool) -> int:
    """The index in SCHEMES for an output of this size.

    `pooled` tiles need an even side. `roomy` says that there is precision to spare: float32, and not in training.
    """
    if taps == 5:
        return FIVE_TAPS
    if padding == 1 and max(height, width) <= 2:
        return WHOLE_MAP
    wide = SIX_WIDE if roomy and min(height, width) >= _SMALLEST_SIDE_FOR_SIX else USUAL if pooled else FIVE_WIDE
    saves = SCHEMES[wide].products(height, width) <= _WORTHWHILE * SCHEMES[USUAL].products(height, width)
    return wide if saves and images * height * width >= _FEWEST_PIXELS_FOR_WIDE_TILES else USUAL

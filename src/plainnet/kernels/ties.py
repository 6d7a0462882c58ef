"""Find the ties in a max pool's window that rounding has broken.

Over a flat part of an image, PyTorch's convolutions give equal pixels, and its pool sends the gradient to the first.
Winograd rounds each place of a tile differently. A tolerance on single values would also catch those that are close
by chance, so whole pixels are compared.
"""

from plainnet.kernels.jit import helper
from plainnet.kernels.quantise import FEWEST_QUANTISED_TERMS
from plainnet.kernels.simd import Floats, count_above, load, multiply_add, splat, sum_across
from plainnet.kernels.target import INT16_PRODUCT, LANES

# What several layers add up to, with a margin.
_FLOAT32_ROUNDING = 2e-5
_INT16_ROUNDING = 4e-3


def may_be_quantised(precision: str, channels: int) -> bool:
    """Fewer channels are never rounded to int16, and could agree by chance within its tolerance."""
    return precision == "fast" and INT16_PRODUCT is not None and channels >= FEWEST_QUANTISED_TERMS


@helper
def repeats(first: Floats, later: Floats, channels: int, quantised: int) -> bool:
    """Whether two pixels are equal within rounding, both as vectors and in most of their channels.

    By the first test alone a large constant channel would hide the others, and by the second many small ones would.
    """
    tolerance = splat((_INT16_ROUNDING if quantised else _FLOAT32_ROUNDING) ** 2)
    votes = 0
    gaps = splat(0)
    bounds = splat(0)
    for channel in range(0, channels, LANES):
        a = load(first + channel)
        b = load(later + channel)
        gap = (a - b) * (a - b)
        bound = multiply_add(a, a, b * b) * tolerance
        votes += count_above(bound, gap) - count_above(gap, bound)
        if votes < 0:  # nearly always at the first vector
            return False
        gaps = gaps + gap
        bounds = bounds + bound
    return count_above(sum_across(bounds), sum_across(gaps)) > 0

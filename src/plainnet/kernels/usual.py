"""`python -m plainnet.kernels.usual WORK` compiles the kernels that it usually needs, in about that order."""

import sys

from plainnet.kernels import balance, dense, filters, finish, norm, packing, pointwise, tiles, winograd
from plainnet.kernels.head_start import done_marker
from plainnet.kernels.jit import Kernel
from plainnet.kernels.products import multiply
from plainnet.kernels.schemes import FIVE_WIDE, SIX_WIDE, USUAL
from plainnet.kernels.target import INT16_PRODUCT, VECTORS
from plainnet.kernels.transforms import (
    FILTER,
    FILTER_GRADIENT,
    INPUT,
    OUTPUT,
    OUTPUT_GRADIENT,
    transform_grids,
    transform_windows,
)
from plainnet.kernels.worker import worker

_SCHEMES = (USUAL, SIX_WIDE, FIVE_WIDE)
_INT16 = INT16_PRODUCT is not None
_INFERENCE = [
    tiles.prepare_patches,
    filters.prepare_filters,
    finish.finish_tiles,
    winograd.convolve,
    multiply(False, False, VECTORS),
    dense.multiply_matrices,
    dense.list_entries,
    worker,
    dense.add_active_rows,
    pointwise.add_parts,
    packing.fold_rows,
    packing.transpose_strip,
    norm.fill_table,
    *(transform_windows(INPUT, scheme) for scheme in _SCHEMES),
    *(transform_grids(kind, scheme) for scheme in _SCHEMES for kind in (FILTER, OUTPUT)),
]
_TRAINING = [
    multiply(_INT16, False, VECTORS),
    pointwise.epilogue_forward,
    winograd.correlate,
    pointwise.epilogue_backward,
    multiply(_INT16, True, VECTORS),
    multiply(False, True, VECTORS),
    pointwise.sum_gradients,
    norm.join_gradients,
    balance.find_uneven,
    transform_windows(OUTPUT_GRADIENT, USUAL),
    transform_grids(FILTER_GRADIENT, USUAL),
]
WORK: dict[str, list[Kernel]] = {"inference": _INFERENCE, "training": _INFERENCE + _TRAINING}

if __name__ == "__main__":
    for kernel in WORK[sys.argv[1]]:
        kernel.keep()
    done_marker(sys.argv[1]).touch()

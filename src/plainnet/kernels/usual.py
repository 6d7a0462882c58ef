"""`python -m plainnet.kernels.usual WORK` compiles the kernels that such work usually needs.

Large kernels come first, and within a list those that a command needs last: it compiles from the other end.
"""

import gc
import sys

from plainnet.kernels import balance, dense, filters, finish, norm, packing, pointwise, tiles, winograd
from plainnet.kernels.head_start import done_marker
from plainnet.kernels.jit import Kernel
from plainnet.kernels.products import multiply
from plainnet.kernels.quantise import quantise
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
_DENSE = [dense.multiply_matrices, dense.list_entries]
_CONVOLUTION = [
    winograd.convolve,
    finish.finish_tiles,
    multiply(False, False, VECTORS),
    filters.prepare_filters,
    tiles.prepare_patches,
]
_SMALL = [
    packing.transpose_strip,
    *(transform_grids(kind, scheme) for scheme in _SCHEMES for kind in (OUTPUT, FILTER)),
    *(transform_windows(INPUT, scheme) for scheme in _SCHEMES),
    norm.fill_table,
    packing.fold_rows,
    worker,
]
_INT16 = [multiply(True, False, VECTORS), quantise(False), quantise(True), balance.find_uneven] if INT16_PRODUCT else []
_BACKWARD = [
    winograd.correlate,
    multiply(False, True, VECTORS),
    multiply(INT16_PRODUCT is not None, True, VECTORS),
    pointwise.add_parts,
    transform_windows(OUTPUT_GRADIENT, USUAL),
    transform_grids(FILTER_GRADIENT, USUAL),
    pointwise.epilogue_backward,
    norm.join_gradients,
    pointwise.sum_gradients,
    pointwise.epilogue_forward,
]
WORK: dict[str, list[Kernel]] = {
    "inference": _DENSE + _CONVOLUTION + _SMALL,
    "training": _CONVOLUTION + _INT16 + _BACKWARD + _DENSE + _SMALL,
}


def compile_all(work: str) -> None:
    for kernel in WORK[work]:
        kernel.keep()
    done_marker(work).touch()


if __name__ == "__main__":
    gc.disable()  # it ends soon
    compile_all(sys.argv[1])

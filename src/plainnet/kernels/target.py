"""The vector width and register tile of the processor that Numba compiles for."""

from numba import config
from numba.core.codegen import get_host_cpu_features

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

# The register tile of a matrix product is ROWS x VECTORS sums, leaving room for one row of operands.
ROWS = 6
if "+avx512f" in FEATURES:
    LANES = 16
    VECTORS = 4
elif "+avx" in FEATURES:
    LANES = 8
    VECTORS = 2
else:
    LANES = 4
    VECTORS = 2 if "+sse2" in FEATURES else 4
IS_NEON = (LANES, VECTORS) == (4, 4)

# x86 multiplies pairs of int16 twice as fast as floats. NEON does not, so there `fast` stays in float32.
INT16_PRODUCT = None
if LANES == 16 and "+avx512bw" in FEATURES:
    INT16_PRODUCT = "avx512.vpdpwssd.512" if "+avx512vnni" in FEATURES else "avx512.pmaddw.d.512"
elif LANES == 8 and "+avx2" in FEATURES:
    INT16_PRODUCT = "avx512.vpdpwssd.256" if "+avxvnni" in FEATURES else "avx2.pmadd.wd"

TERMS_PER_PREFETCH = 1 if LANES == 16 else 2  # narrower vectors leave fewer instructions to spare

PANEL = VECTORS * LANES
"""Output channels that one matrix product covers."""
STRIP = 8 * LANES
"""Columns that one row of a sparse product covers: enough sums to hide each other's latency."""

"""The vector width and register tile of the processor that Numba compiles for."""

from numba import config
from numba.core.codegen import get_host_cpu_features

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

# The register tile of a matrix product is ROWS x VECTORS sums, leaving room for one row of operands.
ROWS = 6
if "+avx512f" in FEATURES:
    LANES, VECTORS = 16, 4
elif "+avx" in FEATURES:
    LANES, VECTORS = 8, 2
else:
    LANES, VECTORS = 4, 2 if "+sse2" in FEATURES else 4

PANEL = VECTORS * LANES
"""Output channels that one matrix product covers."""
CACHE_LINE = 16
"""In floats."""

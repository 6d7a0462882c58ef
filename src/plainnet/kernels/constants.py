"""What the kernels share with code that must not load Numba."""

LINEAR, RELU, TANH = range(3)
"""The activations that can follow a convolution."""

LINE = 16
"""Floats in a line of the cache."""

SHORTEST = 1e-10
SMALLEST_ENERGY = 1e-12
WINDOW = (0.25, 0.5, 0.25)  # Hann's

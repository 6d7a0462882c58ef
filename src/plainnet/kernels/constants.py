"""What the kernels must agree on with the code that stands in for them in PyTorch. It needs no Numba."""

LINEAR, RELU, TANH = range(3)
"""The activations that can follow a convolution."""

SHORTEST = 1e-10
SMALLEST_ENERGY = 1e-12
WINDOW = (0.25, 0.5, 0.25)  # Hann's

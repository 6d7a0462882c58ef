"""The CPU kernels, which Numba compiles. Nothing here imports PyTorch, so a process that only compiles starts soon."""

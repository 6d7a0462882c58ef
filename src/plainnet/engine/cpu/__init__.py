"""Winograd kernels for the CPU. Importing `block` compiles them, or loads them from the cache."""

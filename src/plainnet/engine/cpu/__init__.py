"""Launch the CPU kernels, as differentiable operations on tensors."""

"""PyTorch's own fused kernels."""

"""What the trace knows of PyTorch's own attention kernels."""

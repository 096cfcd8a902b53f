"""Site description -> kernels."""

"""Runs a site on PyTorch's own fused attention, where we have no kernel for it. Nothing here needs Triton."""

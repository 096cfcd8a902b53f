"""Finds each softmax and its two matmuls, and infers the site's axes, operands and score."""

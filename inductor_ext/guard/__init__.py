"""Checks a fused site against its original operations, on a sample of the real activations."""

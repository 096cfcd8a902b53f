"""Triton kernels for every card from sm_80 on, and for the interpreter."""

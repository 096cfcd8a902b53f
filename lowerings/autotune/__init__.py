"""Chooses among kernels by timing them."""

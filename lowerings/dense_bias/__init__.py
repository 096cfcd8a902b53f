"""Copies a bias whose rows are unaligned or shifted into one that vector loads and TMA can read.

Kernels take about three times as long over such a bias, and read it once for each batch position that shares it.
"""

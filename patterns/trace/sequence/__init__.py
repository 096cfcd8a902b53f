"""Attention on DTensors whose sequence is sharded: each rank keeps its queries, and gathers the keys and values.

Left to itself, DTensor would move the scores between ranks. The trace places them as a fused site wants them, and puts
the result where DTensor would have. If the site is then declined, the program is as it was.
"""

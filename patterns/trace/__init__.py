"""Dynamo's graph as a graph of ATen operations, for analysis only."""

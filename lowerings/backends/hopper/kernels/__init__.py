"""The Hopper kernels, in Gluon. The `HopperKernel` of each makes the `config` that it is compiled for.

A CTA is persistent. Its producer warp picks work tiles and loads their operands with TMA, and each of its consumer
warpgroups owns 64 positions of a work tile. A `tile` in a config describes a buffer in shared memory.
"""

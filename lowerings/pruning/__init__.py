"""Skips the blocks whose weights are certain to underflow, as those far from the diagonal do under ALiBi.

The norms of a block's queries and keys bound its scores, and from that bound follows the range of its logits. A full
block is pruned if all of its range lies so far below that of another one in its row that eager's weights are 0 there.
Kernels then run as they would on a mask that varies by head.
"""

"""Moves the live keys to the front, where a mask on the keys alone leaves them scattered over all blocks.

Attention does not depend on the order of its keys. So the usual kernels run on sorted copies of the keys, the values
and the mask, in which the masked keys fill whole blocks, and the gradients are then put back in their places.
"""

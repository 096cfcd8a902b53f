"""Device functions that all backends share. Gluon kernels call them too, so those with a layout to choose are not here.

Importing one needs Triton, so only generated modules do. In these and in each backend's `kernels/`, `b` is a tuple with
a position along each batch axis, and `bi` the same as one number. `i` and `j` are positions of queries and of keys,
and `i0` and `j0` the first of a tile. What a kernel lacks is None, which the compiler tests and no card does.

Triton 3.6 turns any other constant that lies in a nested tuple into None, so constants travel in a `static` config.
It also cannot compare a tuple that holds a None with None.
"""

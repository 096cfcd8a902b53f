"""Site description -> kernels: templates, block maps and tuning. Triton is imported when a kernel is built."""

from inductor_ext.lowerings.block_map import block_map_size, build_block_map, mask_of
from inductor_ext.lowerings.call import Gradients, Inputs, Outputs
from inductor_ext.lowerings.dropout import dropout_keep
from inductor_ext.lowerings.kept import saved_shapes
from inductor_ext.lowerings.kernels import Kernels, clear_caches
from inductor_ext.lowerings.limits import unsupported
from inductor_ext.lowerings.masks import Mask

__all__ = [
    "Gradients",
    "Inputs",
    "Kernels",
    "Mask",
    "Outputs",
    "block_map_size",
    "build_block_map",
    "clear_caches",
    "dropout_keep",
    "mask_of",
    "saved_shapes",
    "unsupported",
]

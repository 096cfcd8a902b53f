"""Site description -> kernels: templates, block maps and tuning. Triton is imported when a kernel is built."""

from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.analysis.saved_tensors import saved_shapes
from inductor_ext.lowerings.analysis.support import unsupported
from inductor_ext.lowerings.block_mask.builder import block_map_size, build_block_map, mask_of
from inductor_ext.lowerings.call import Gradients, Inputs, Outputs
from inductor_ext.lowerings.kernels import Kernels, clear_caches

__all__ = [
    "Gradients",
    "Inputs",
    "Kernels",
    "Mask",
    "Outputs",
    "block_map_size",
    "build_block_map",
    "clear_caches",
    "mask_of",
    "saved_shapes",
    "unsupported",
]

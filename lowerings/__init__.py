"""From a site's description and a call's shapes to a plan of launches. Triton is imported when a kernel is built."""

from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.analysis.saved_tensors import SAVED, saved_shapes
from inductor_ext.lowerings.analysis.score import mask_of
from inductor_ext.lowerings.analysis.support import advice_at_limit, without_kernels
from inductor_ext.lowerings.block_mask.builder import bind_block_mask, build_classifier_ahead
from inductor_ext.lowerings.block_mask.layout import block_mask_size
from inductor_ext.lowerings.caches import BoundedCache
from inductor_ext.lowerings.call import Call, Placement, aux_name, incoming_name, input_names, output_name
from inductor_ext.lowerings.codegen.compiler import can_build_ahead
from inductor_ext.lowerings.device import device_of
from inductor_ext.lowerings.executor import BoundPlan
from inductor_ext.lowerings.kernels import ASSUMED_CARD, Kernels, clear_caches, unsupported
from inductor_ext.lowerings.library_only.kernels import LibraryKernels, library_unsupported
from inductor_ext.lowerings.peaks.plans import bind_sending, build_sending_ahead
from inductor_ext.lowerings.pipeline import Lowering
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Direction, Options

__all__ = [
    "ASSUMED_CARD",
    "SAVED",
    "BoundPlan",
    "BoundedCache",
    "Call",
    "Direction",
    "Kernels",
    "LaunchPlan",
    "LibraryKernels",
    "Lowering",
    "Mask",
    "Options",
    "Placement",
    "advice_at_limit",
    "aux_name",
    "bind_block_mask",
    "bind_sending",
    "block_mask_size",
    "build_classifier_ahead",
    "build_sending_ahead",
    "can_build_ahead",
    "clear_caches",
    "device_of",
    "incoming_name",
    "input_names",
    "library_unsupported",
    "mask_of",
    "output_name",
    "saved_shapes",
    "unsupported",
    "without_kernels",
]

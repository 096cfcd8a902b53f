"""The kernel that sends the peaks."""

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.peaks import HALF, INFINITY


@triton.jit
def send_peaks(peaks: tl.tensor, mailbox: tl.tensor) -> None:
    """One exchange reads and clears them, so that nothing is lost of a forward on another stream."""
    places = tl.arange(0, 2 * HALF)
    found = tl.atomic_xchg(peaks + places, tl.full([2 * HALF], -INFINITY, tl.float32), sem="relaxed")
    tl.store(mailbox + places, found)

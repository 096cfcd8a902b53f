"""Twenty layers from real models' configurations, on which no kernel was tuned.

Heads, lengths and windows are the named model's. Dropout is off, and rotary tables have the model's shape but not its
values. The layers are an out-of-sample test, so their shapes and their spelling do not change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks.layers.layer import Layer
from benchmarks.unseen import diffusion, language, protein, speech, video, vision

# Each layer, with toy sizes at which its masks still hide something.
_TINY_SIZES: dict[Callable[..., Layer], dict[str, Any]] = {
    vision.siglip: {"n": 9, "images": 1},
    vision.qwen_vl: {"rows": 6, "columns": 4, "window": 4},
    vision.sam: {"side": 3, "windows": 2},
    vision.hiera: {"windows": 2},
    video.video_swin: {"window": (2, 2, 3), "windows": (2, 1, 2), "clips": 2},
    video.videoprism: {"places": 2},
    video.vjepa_ac: {"frames": 3, "frame": 4, "clips": 1},
    video.nuwa: {"frames": 3, "side": 3, "clips": 1},
    speech.whisper: {"n": 6, "batch": 1},
    speech.parakeet: {"n": 7, "batch": 2},
    speech.mimi: {"n": 9, "window": 4, "batch": 2},
    protein.esm2: {"n": 8, "batch": 2},
    protein.msa_column: {"n": 8, "residues": 2},
    protein.atoms: {"n": 8, "queries": 4, "keys": 8, "samples": 2},
    diffusion.flux: {"n": 4, "text": 3},
    diffusion.pixart: {"n": 6, "text": 10, "images": 2},
    diffusion.hdit: {"side": 5, "window": 3, "images": 2},
    language.phi3: {"n": 8, "window": 3},
    language.modernbert: {"n": 9, "reach": 2, "batch": 2},
    language.speculative: {"n": 24, "batch": 2},
}
UNSEEN = {make.__name__: make for make in _TINY_SIZES}


def build(name: str, device: str, tiny: bool = False) -> Layer:
    """Stock Inductor counts as a rewrite of every layer: on short sequences it may be the fastest."""
    make = UNSEEN[name]
    layer = make(device, **_TINY_SIZES[make]) if tiny else make(device)
    layer.rewrites["stock"] = layer.by_hand
    return layer

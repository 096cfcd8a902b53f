"""JSON that travels with `torch.compiler.save_cache_artifacts()`.

It goes as one of Inductor's own autotuning results, which any process can load, also before it has imported us.
Loading writes each to a file in Inductor's cache folder.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch


def caches_are_disabled() -> bool:
    return bool(torch.compiler.config.force_disable_caches)


def _key(name: str) -> str:
    return f"inductor_ext/{name}.json"


def record(name: str, content: Any) -> None:
    from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), _key(name), content)


def loaded(name: str) -> Any:
    """What `torch.compiler.load_cache_artifacts()` has brought under this name, or None."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    try:
        return json.loads(Path(cache_dir(), _key(name)).read_bytes())
    except (OSError, ValueError):
        return None

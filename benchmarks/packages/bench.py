"""Three transformers models as AOTInductor packages and under torch.compile, at sizes other than the example's."""

from __future__ import annotations

import copy
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

import inductor_ext
from benchmarks.harness import timing
from benchmarks.harness.attention import relative_error
from benchmarks.harness.bench import Job, Row, noting_sites
from benchmarks.harness.card import Card
from benchmarks.models import VOCABULARY, WIDE

Size = tuple[int, ...]  # sequences and tokens, or images


@dataclass(frozen=True)
class Packaged:
    config: dict[str, Any]
    example: Size
    sizes: tuple[Size, ...]


PACKAGED = {
    "llama": Packaged(WIDE | dict(max_position_embeddings=4096), (2, 2048), ((3, 3000), (4, 1536), (24, 333))),
    "bert": Packaged(dict(num_hidden_layers=4), (16, 256), ((64, 512), (160, 200), (96, 384))),
    "vit": Packaged(dict(num_hidden_layers=4), (32,), ((100,), (160,), (256,))),
}
TINY = dict(num_hidden_layers=1, hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=2)


class _HiddenStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs).last_hidden_state


class PackageBench:
    """Both sides load the model with eager attention in bfloat16, and take dynamic sizes."""

    def __init__(self, job: Job, card: Card) -> None:
        self.job, self.card, self.spec = job, card, PACKAGED[job.case]
        self.sites: set[str] = set()

    def _inputs(self, size: Size) -> tuple[Tensor, ...]:
        """Text is padded by up to half: on the left for a decoder, and else on the right."""
        batch, *tokens = (2 + size[0] % 3, *(8 + each % 7 for each in size[1:])) if self.job.tiny else size
        torch.manual_seed(1)
        with torch.device(self.card.device):
            if not tokens:
                return (torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16),)
            mask = (torch.arange(tokens[0]) < torch.randint(tokens[0] // 2, tokens[0] + 1, (batch, 1))).long()
            return torch.randint(VOCABULARY, mask.shape), mask.flip(1) if self.job.case == "llama" else mask

    def _package(self) -> Any:
        example, dynamic = self._inputs(self.spec.example), dict.fromkeys(range(len(self.spec.example)), Dim.DYNAMIC)
        exported = torch.export.export(self.model, example, dynamic_shapes=[(dynamic,) * len(example)])
        program = inductor_ext.fuse(exported)
        with tempfile.TemporaryDirectory() as folder:
            path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
            return torch._inductor.aoti_load_package(path)

    @torch.no_grad()
    def prepare(self, side: str) -> Row:
        import transformers

        config = transformers.AutoConfig.for_model(self.job.case, vocab_size=VOCABULARY, **self.spec.config)
        config.update({"use_cache": False, **(TINY if self.job.tiny else {})})
        torch.manual_seed(0)
        with torch.device(self.card.device):
            model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=torch.bfloat16)
        self.model, row = _HiddenStates(model).eval(), Row()
        start, waited = time.perf_counter(), self.card.waited_s
        with noting_sites(row, self.sites):
            compile_model = partial(torch.compile, self.model, backend="inductor_ext", dynamic=True)
            self.function = self._package() if side == "package" else compile_model()
            for size in self.spec.sizes:
                self.function(*self._inputs(size))
        return row | {"first_s": time.perf_counter() - start - (self.card.waited_s - waited)}

    @torch.no_grad()
    def measure(self, side: str) -> Row:
        """Errors are against the same weights in float32."""
        wide, sizes = copy.deepcopy(self.model).float(), {}
        for size in self.spec.sizes:
            inputs = self._inputs(size)
            exact = wide(*(each.float() if each.is_floating_point() else each for each in inputs)).double()
            sizes[" × ".join(map(str, size))] = {
                "ms": timing.launched_ms(partial(self.function, *inputs), 4 * self.job.window_ms),
                "own_error": relative_error(self.function(*inputs), exact),
                "eagers_error": relative_error(self.model(*inputs), exact),
            }
        return {"sizes": sizes, "fwd_ms": sum(each["ms"] for each in sizes.values())}

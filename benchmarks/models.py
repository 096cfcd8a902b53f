"""A training step of six transformers models: four layers at real width, bf16 autocast, a padded batch."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.harness import timing
from benchmarks.harness.bench import Job, Row, Unsupported, compiled, noting_sites
from benchmarks.harness.card import Card

VOCABULARY = 8192


@dataclass(frozen=True)
class Model:
    head: str
    batch: int
    tokens: int
    config: dict[str, Any]
    has_sdpa: bool = True


WIDE = dict(
    num_hidden_layers=4,
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)
T5 = dict(num_layers=2, d_model=768, d_ff=3072, num_heads=12, decoder_start_token_id=0)
MODELS = {
    "gpt2": Model("CausalLM", 16, 1024, dict(n_layer=4)),
    "bert": Model("MaskedLM", 64, 512, dict(num_hidden_layers=4)),
    "t5": Model("Seq2SeqLM", 16, 1024, T5),
    "llama": Model("CausalLM", 2, 4096, WIDE | dict(max_position_embeddings=4096)),
    "gemma2": Model("CausalLM", 2, 4096, WIDE | dict(sliding_window=1024)),
    "bloom": Model("CausalLM", 8, 2048, dict(n_layer=4, hidden_size=1024, n_head=16), has_sdpa=False),
}
TINY = dict(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, num_key_value_heads=2)
# Rough peak bytes: of a step without its scores, and of each score that stock Inductor keeps for the backward.
STEP_BYTES, SCORE_BYTES = 7 * 2**30, 6


class ModelBench:
    """The sides `sdpa` and `sdpa_ext` load the model with SDPA attention, and the others with eager attention."""

    def __init__(self, job: Job, card: Card) -> None:
        self.job, self.card, self.spec = job, card, MODELS[job.case]
        self.sites: set[str] = set()

    def _build(self, attention: str) -> None:
        import transformers

        spec = self.spec
        config = transformers.AutoConfig.for_model(self.job.case, vocab_size=VOCABULARY, **spec.config)
        batch, tokens = (2, 16) if self.job.tiny else (spec.batch, spec.tokens)
        config.update(TINY if self.job.tiny else {})
        config.use_cache = False
        torch.manual_seed(0)
        with torch.device(self.card.device):
            auto = getattr(transformers, f"AutoModelFor{spec.head}")
            self.model = auto.from_config(config, attn_implementation=attention).train()
            self.ids = torch.randint(8, VOCABULARY, (batch, tokens))
            self.mask = (torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (batch, 1))).long()

    def _step(self) -> torch.Tensor:
        with torch.autocast(self.card.device, torch.bfloat16):
            loss = self.function(input_ids=self.ids, attention_mask=self.mask, labels=self.ids).loss
        loss.backward()
        self.model.zero_grad()
        return loss.detach()

    def prepare(self, side: str) -> Row:
        if side.startswith("sdpa") and not self.spec.has_sdpa:
            raise Unsupported("the model has no SDPA path")
        self._build("sdpa" if side.startswith("sdpa") else "eager")
        self.function = self.model if side == "eager" else compiled(self.model, side)
        config = self.model.config
        scores = self.ids.numel() * self.ids.shape[1] * config.num_attention_heads * config.num_hidden_layers
        scores *= 3 if config.is_encoder_decoder else 1
        size = STEP_BYTES + (scores * SCORE_BYTES if side in ("eager", "inductor") else 0)
        row: Row = {}
        start, waited = time.perf_counter(), self.card.waited_s
        with self.card.memory(0 if self.job.tiny else size), noting_sites(row, self.sites):
            row["loss"] = self._step().item()
        return row | {"first_s": time.perf_counter() - start - (self.card.waited_s - waited)}

    def measure(self, side: str) -> Row:
        row: Row = {}
        with noting_sites(row, self.sites):
            row["train_mib"] = timing.peak_mib(self._step)[1]
            row["train_ms"] = timing.launched_ms(self._step, 8 * self.job.window_ms)
        return row

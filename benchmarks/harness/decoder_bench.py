"""A training step and a decode step of two transformers decoders: four layers at real width, with no padding."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.harness import timing
from benchmarks.harness.bench import Job, Row, compiled, noting_sites
from benchmarks.harness.card import Card

VOCABULARY = 8192
_HEADS = dict(num_hidden_layers=4, num_attention_heads=32, num_key_value_heads=8, head_dim=128)
DECODERS: dict[str, dict[str, Any]] = {
    "llama": _HEADS | dict(hidden_size=4096, intermediate_size=14336),  # as in Llama 3 8B
    "qwen3": _HEADS | dict(hidden_size=2560, intermediate_size=9728),  # as in Qwen3 4B
}
TINY = dict(
    num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, head_dim=16, hidden_size=32, intermediate_size=32
)
STEP_BYTES = 10 * 2**30


class DecoderBench:
    """The side `inductor_ext` loads the model with eager attention, and the others with SDPA."""

    def __init__(self, job: Job, card: Card) -> None:
        self.job, self.card = job, card
        self.sites: set[str] = set()

    def _build(self, side: str) -> None:
        import transformers

        sizes = TINY if self.job.tiny else DECODERS[self.job.case]
        # The decode step is of 8 sequences, whose caches are half full.
        tokens, sequences = (16, 2) if self.job.tiny else (4096, 8)
        config = transformers.AutoConfig.for_model(
            self.job.case, vocab_size=VOCABULARY, max_position_embeddings=tokens, **sizes
        )
        torch.manual_seed(0)
        with torch.device(self.card.device):
            attention = "eager" if side == "inductor_ext" else "sdpa"
            self.model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=attention, dtype=torch.bfloat16
            )
            self.ids, prompts = (torch.randint(VOCABULARY, shape) for shape in ((2, tokens), (sequences, tokens // 2)))
        self.cache, self.token = transformers.StaticCache(config, tokens), prompts[:, -1:].contiguous()
        with torch.no_grad():
            # In chunks: uncompiled, the whole prompt's scores would take several times STEP_BYTES.
            for chunk in prompts.chunk(8, dim=1):
                self.model(chunk, past_key_values=self.cache, logits_to_keep=1)
        self.lengths = [layer.cumulative_length for layer in self.cache.layers]  # type: ignore[attr-defined]
        self.filled = [length.clone() for length in self.lengths]
        self.function = self.model if side == "eager" else compiled(self.model, side)

    def _train(self) -> torch.Tensor:
        loss: torch.Tensor = self.function(self.ids, labels=self.ids, use_cache=False).loss
        loss.backward()  # type: ignore[no-untyped-call]
        self.model.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def _decode(self) -> None:
        """Always at the same position."""
        for length, filled in zip(self.lengths, self.filled, strict=True):
            length.copy_(filled)
        self.function(self.token, past_key_values=self.cache)

    def prepare(self, side: str) -> Row:
        row: Row = {}
        with self.card.memory(0 if self.job.tiny else STEP_BYTES), noting_sites(row, self.sites):
            self._build(side)
            row["loss"] = self._train().item()
            self._decode()
        return row

    def measure(self, side: str) -> Row:
        row: Row = {}
        with noting_sites(row, self.sites):
            row["train_ms"] = timing.launched_ms(self._train, 16 * self.job.window_ms)
            row["decode_ms"] = timing.replayed_ms(self._decode, self.job.window_ms)
        return row

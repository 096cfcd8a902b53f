"""Fuse an unedited transformers model, Gemma 2: soft-capped scores, grouped heads, a sliding window, padding."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the kernels on the CPU

from transformers import AutoModel, Gemma2Config

import inductor_ext

device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
config = Gemma2Config(num_hidden_layers=2, sliding_window=8, vocab_size=128, use_cache=False, **sizes)
# AutoModel.from_pretrained(name, attn_implementation="eager") works the same way.
model = AutoModel.from_config(config, attn_implementation="eager").to(device).eval()
tokens = torch.randint(128, (2, 24), device=device)
mask = torch.ones_like(tokens)
mask[1, :5] = 0

inductor_ext.enable()  # a plain torch.compile now fuses, also the one inside a Trainer
with torch.no_grad():
    expected = model(tokens, mask).last_hidden_state
    fused = torch.compile(model)(tokens, mask).last_hidden_state
inductor_ext.disable()

torch.testing.assert_close(fused, expected, atol=1e-4, rtol=1e-4)
print(inductor_ext.report())

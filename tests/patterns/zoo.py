"""Tiny transformers models with random weights, for the tests of unedited architectures. Nothing is downloaded.

`build(name)` gives a model, its keyword arguments and the number of attention sites that one call runs. The model
is in float32, on the CPU and in eval mode. The second row of the batch is padded wherever the model takes a mask.
Layer drop and SpecAugment are off, so that the number of sites holds in training too.
"""

import torch
import transformers

BATCH, SEQ, TARGET, VOCAB = 2, 48, 24, 128
HIDDEN, HEADS, FFN = 128, 4, 128  # head dim 32


def _padding(length, left=False):
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, length * 2 // 3 :] = 0
    return mask.flip(1) if left else mask


def _tokens(length):
    return torch.randint(5, VOCAB, (BATCH, length))


def text():
    return dict(input_ids=_tokens(SEQ), attention_mask=_padding(SEQ))


def causal():
    # Left padding, as in batched serving: it leaves some query rows fully masked.
    return dict(input_ids=_tokens(SEQ), attention_mask=_padding(SEQ, left=True), use_cache=False)


def _target():
    return dict(decoder_input_ids=_tokens(TARGET), decoder_attention_mask=_padding(TARGET), use_cache=False)


def seq2seq():
    return text() | _target()


def speech2text():
    return dict(input_features=torch.randn(BATCH, 16, 2 * SEQ)) | _target()


def waveform():
    return dict(input_values=torch.randn(BATCH, 1000), attention_mask=_padding(1000))


def image():
    return dict(pixel_values=torch.randn(BATCH, 3, 32, 32))


def text_and_image():
    return text() | image()


CORE = dict(hidden_size=HIDDEN, num_attention_heads=HEADS, num_hidden_layers=1)
WORDS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
BASE = CORE | WORDS
TEXT = BASE | dict(intermediate_size=FFN)
GQA = TEXT | dict(num_key_value_heads=2, head_dim=32)
LOCAL_GLOBAL = dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
HYBRID = GQA | LOCAL_GLOBAL | dict(sliding_window=16)
VISION = CORE | dict(intermediate_size=FFN, image_size=32, patch_size=4)
AUDIO = TEXT | dict(
    conv_dim=(16, 16),
    conv_stride=(5, 4),
    conv_kernel=(10, 4),
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=2,
    layerdrop=0.0,
    apply_spec_augment=False,
)
ENC_DEC = WORDS | dict(
    d_model=HIDDEN,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=HEADS,
    decoder_attention_heads=HEADS,
    encoder_ffn_dim=FFN,
    decoder_ffn_dim=FFN,
    decoder_start_token_id=1,
)

# name: (model_type, input maker, attention sites, config)
ZOO = {
    # encoders
    "bert": ("bert", text, 1, TEXT),
    "distilbert": ("distilbert", text, 1, BASE | dict(hidden_dim=FFN)),
    "albert": ("albert", text, 1, TEXT),
    "deberta_v2": (
        "deberta-v2",
        text,
        1,
        TEXT | dict(relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=16, share_att_key=True),
    ),
    "convbert": ("convbert", text, 1, TEXT | dict(embedding_size=HIDDEN)),
    "xlnet": ("xlnet", text, 1, WORDS | dict(d_model=HIDDEN, n_head=HEADS, d_head=32, n_layer=1, d_inner=FFN)),
    "esm": ("esm", text, 1, TEXT | dict(position_embedding_type="rotary", mask_token_id=3)),
    # encoder-decoders
    "t5": ("t5", seq2seq, 3, WORDS | dict(d_model=HIDDEN, num_heads=HEADS, d_kv=32, num_layers=1, d_ff=FFN)),
    "whisper": ("whisper", speech2text, 3, ENC_DEC | dict(num_mel_bins=16, max_source_positions=SEQ)),
    # decoders
    "gpt2": ("gpt2", causal, 1, BASE),
    "gpt_neo": (
        "gpt_neo",
        causal,
        2,
        WORDS
        | dict(
            hidden_size=HIDDEN,
            num_heads=HEADS,
            num_layers=2,
            attention_types=[[["global", "local"], 1]],
            window_size=16,
            max_position_embeddings=128,
        ),
    ),
    "gpt_neox": ("gpt_neox", causal, 1, TEXT),
    "bloom": ("bloom", causal, 1, BASE),
    "mpt": ("mpt", causal, 1, BASE),
    "llama": ("llama", causal, 1, GQA),
    "mistral": ("mistral", causal, 1, GQA | dict(sliding_window=16)),
    "phi3": ("phi3", causal, 1, TEXT),
    "gemma2": ("gemma2", causal, 2, HYBRID),
    "gemma3": ("gemma3_text", causal, 2, HYBRID),
    "qwen3": ("qwen3", causal, 1, GQA),
    "gpt_oss": ("gpt_oss", causal, 2, HYBRID | dict(num_local_experts=2, num_experts_per_tok=1)),
    "deepseek_v3": (
        "deepseek_v3",
        causal,
        1,
        TEXT
        | dict(
            num_key_value_heads=HEADS,
            q_lora_rank=32,
            kv_lora_rank=32,
            qk_nope_head_dim=32,
            qk_rope_head_dim=16,
            v_head_dim=32,
        ),
    ),
    "doge": ("doge", causal, 1, TEXT | dict(num_key_value_heads=2, keep_window_size=16)),
    # vision and audio
    "vit": ("vit", image, 1, VISION),
    "beit": ("beit", image, 1, VISION | dict(use_relative_position_bias=True)),
    "swin": (
        "swin",
        image,
        2,
        dict(image_size=32, patch_size=4, embed_dim=HIDDEN, depths=[2], num_heads=[HEADS], window_size=4),
    ),
    "clip": ("clip", text_and_image, 2, dict(text_config=TEXT, vision_config=VISION)),
    "wav2vec2": ("wav2vec2", waveform, 1, AUDIO),
}
NAMES = list(ZOO)


def build(name, attention="eager", **config_overrides):
    model_type, make_inputs, n_sites, settings = ZOO[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(settings | config_overrides))
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    return model.eval(), make_inputs(), n_sites

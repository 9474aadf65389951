"""Tiny configurations of transformers' model families, each with a batch to train on."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
WORDS, HIDDEN, INNER, LENGTH = 512, 64, 256, 256
BODY = {
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = BODY | {"vocab_size": WORDS, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"head_dim": 32}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": INNER}
LATENT = ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LINEAR = HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
    **{f"linear_{kind}_head_dim": 16 for kind in ("key", "value")},
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 32}
PATCHES = {"image_size": 32, "patch_size": 2}
WAVES = {"conv_dim": (16,), "conv_stride": (2,), "conv_kernel": (2,), "num_conv_pos_embeddings": 16}
SEQ2SEQ = {
    **{"d_model": HIDDEN, "vocab_size": WORDS, "decoder_start_token_id": 1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": INNER}.items()
    },
}


def ids():
    return torch.randint(3, WORDS, (2, LENGTH))


def text():
    return dict.fromkeys(("input_ids", "labels"), ids())


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


def waves():
    return {"input_values": torch.randn(2, 2 * LENGTH), "labels": torch.tensor([0, 1])}


def spectrograms():
    return {"input_features": torch.randn(2, 8, 2 * LENGTH), "labels": ids()}


def decoder(**options):
    return "CausalLM", DECODER | options, text


def encoder(**options):
    return "MaskedLM", TEXT | options, text


def vision(**options):
    return "ImageClassification", BODY | PATCHES | options, images


def audio(**options):
    return (
        "AudioClassification",
        BODY | WAVES | {"mask_time_prob": 0.0, "layerdrop": 0.0} | options,
        waves,
    )


# By model type: the task, the configuration, and what makes a batch.
FAMILIES = {
    # Dense decoders
    "llama": decoder(),
    "mistral": decoder(sliding_window=64),
    "qwen3": decoder(**HEADS),
    "gemma2": decoder(**HEADS),
    "gemma3_text": decoder(**HEADS, sliding_window=64),
    "phi3": decoder(),
    "olmo2": decoder(),
    "cohere": decoder(),
    "gpt2": ("CausalLM", {"n_embd": HIDDEN, "n_layer": 2, "n_head": 2, "vocab_size": WORDS}, text),
    "gpt_neox": decoder(),
    # Mixtures of experts
    "mixtral": decoder(num_local_experts=4),
    "qwen3_moe": decoder(**HEADS, **ROUTED, num_experts=4),
    "olmoe": decoder(num_experts=4, num_experts_per_tok=2),
    "gpt_oss": decoder(**HEADS, num_local_experts=4, num_experts_per_tok=2),
    # Those with a shared expert
    "qwen2_moe": decoder(**SHARED),
    "ernie4_5_moe": decoder(moe_num_experts=4, moe_k=2, moe_intermediate_size=64),
    "granitemoeshared": decoder(num_local_experts=4, shared_intermediate_size=INNER),
    "glm4_moe": decoder(**HEADS, **LATENT),
    "deepseek_v3": decoder(**LATENT, q_lora_rank=32, kv_lora_rank=32),
    # Hybrids
    "qwen3_next": decoder(**SHARED, **LINEAR),
    "qwen3_5_moe_text": decoder(**SHARED, **LINEAR),
    "bamba": decoder(**MAMBA, attn_layer_indices=[1]),
    "lfm2": decoder(layer_types=["conv", "full_attention"]),
    # Encoders, and encoders with decoders
    "bert": encoder(),
    "modernbert": encoder(bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2),
    "deberta-v2": encoder(),
    "t5": (
        "Seq2SeqLM",
        SEQ2SEQ | {"d_ff": INNER, "d_kv": 32, "num_heads": 2, "num_layers": 2},
        text,
    ),
    "bart": ("Seq2SeqLM", SEQ2SEQ, text),
    # Vision
    "vit": vision(),
    "dinov2": vision(),
    "swin": (
        "ImageClassification",
        PATCHES | {"depths": [2], "num_heads": [2], "window_size": 4},
        images,
    ),
    # Audio
    "wav2vec2": audio(),
    "whisper": (
        "SpeechSeq2Seq",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": LENGTH},
        spectrograms,
    ),
}


def model_of(family):
    task, options, _ = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, use_cache=False, **options)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()


def batch_of(family, device):
    return {name: tensor.to(device) for name, tensor in FAMILIES[family][2]().items()}

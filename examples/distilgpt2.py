"""Loads distilgpt2 into TransformerLayers, checks it against transformers, and generates text.

Needs: pip install transformers
"""

import torch
from transformers import AutoModel, AutoTokenizer

import transformer_engine.pytorch as te

NAME = "distilbert/distilgpt2"
OURS_FOR_THEIRS = {
    "ln_1.": "self_attention.layernorm_qkv.layer_norm_",
    "attn.c_attn.": "self_attention.layernorm_qkv.",
    "attn.c_proj.": "self_attention.proj.",
    "ln_2.": "layernorm_mlp.layer_norm_",
    "mlp.c_fc.": "layernorm_mlp.fc1_",
    "mlp.c_proj.": "layernorm_mlp.fc2_",
}


def convert(block, config) -> te.TransformerLayer:
    layer = te.TransformerLayer(
        config.n_embd,
        4 * config.n_embd,
        config.n_head,
        layernorm_epsilon=config.layer_norm_epsilon,
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        attn_input_format="bshd",
    )
    # GPT-2 stores its matrices transposed.
    state = {
        ours + kind: block.get_parameter(theirs + kind).t()
        for theirs, ours in OURS_FOR_THEIRS.items()
        for kind in ("weight", "bias")
    }
    layer.load_state_dict(state)
    return layer.eval()


def hidden_states(tokens, cache=None):
    start = 0 if cache is None else cache.sequence_len_offset
    hidden = original.wte(tokens) + original.wpe.weight[start : start + tokens.size(1)]
    for layer in layers:
        hidden = layer(hidden, inference_params=cache)
    return original.ln_f(hidden)


torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
original = AutoModel.from_pretrained(NAME).to(device).eval()
layers = [convert(block, original.config) for block in original.h]

prompt = tokenizer("The best way to train a large model is", return_tensors="pt").input_ids.to(
    device
)
gap = (hidden_states(prompt) - original(prompt).last_hidden_state).abs().max().item()
print(f"largest difference from transformers' hidden states: {gap:.1e}")
assert gap < 1e-3

cache, pieces = te.InferenceParams(max_batch_size=1, max_sequence_length=32), [prompt]
for _ in range(10):
    logits = hidden_states(pieces[-1], cache)[:, -1:] @ original.wte.weight.T
    cache.sequence_len_offset += pieces[-1].size(1)
    pieces.append(logits.argmax(-1))
print(tokenizer.decode(torch.cat(pieces, 1)[0]))

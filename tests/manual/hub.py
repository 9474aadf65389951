"""Tiny stand-ins for the models and datasets that the samples name.

transformers and datasets take a name for a local folder if there is one. So a sample runs exactly
as it is printed, and with no network, in a directory that has these folders.
"""

import json

import torch

MODELS = "Qwen/Qwen3-4B", "Qwen/Qwen3-8B", "Qwen/Qwen3-14B", "Qwen/Qwen3-32B"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
WORDS = 64
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} w2 {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def write_model(folder, layers=2, width=64):
    import tokenizers
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=WORDS, num_hidden_layers=layers, **sizes, **heads)
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)

    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w1")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", eos_token="w2", chat_template=_TEMPLATE
    ).save_pretrained(folder)


def _turn(role):
    return {"role": role, "content": " ".join(f"w{n}" for n in torch.randint(3, WORDS, (3,)))}


def write_datasets(directory):
    def preference():
        question = _turn("user")
        return {name: [question, _turn("assistant")] for name in ("chosen", "rejected")}

    makers = {
        "trl-lib/Capybara": lambda: {"messages": [_turn("user"), _turn("assistant")]},
        "trl-lib/ultrafeedback_binarized": preference,
    }
    for name, make in makers.items():
        (directory / name).mkdir(parents=True)
        rows = (json.dumps(make()) + "\n" for _ in range(2))
        (directory / name / "train.jsonl").write_text("".join(rows))


def write_all(directory):
    write_datasets(directory)
    for name in MODELS:
        write_model(directory / name)

"""Trains adapters on a small 4-bit Llama (QLoRA), with TRL's SFTTrainer at its defaults.

Those include gradient checkpointing and a fused loss, and neither has to be turned off. The weights
and texts are random, so nothing is downloaded. For the real job, give ``from_pretrained`` the
model's name, and load its tokenizer.

Needs: pip install trl peft bitsandbytes
"""

import argparse
import tempfile

import tokenizers
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import transformer_engine.pytorch as te

WORDS, WIDTH, INNER, LENGTH, TEXTS = 128, 64, 12288, 63, 16


def load_tokenizer() -> PreTrainedTokenizerFast:
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", eos_token="w2")


def load_model(folder: str) -> LlamaForCausalLM:
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    return LlamaForCausalLM.from_pretrained(
        folder, quantization_config=nf4, device_map="cpu", use_kernels=False
    )


def load_texts() -> Dataset:
    rows = torch.randint(3, WORDS, (TEXTS, LENGTH)).tolist()
    return Dataset.from_dict({"text": ["".join(f" w{word}" for word in row) for row in rows]})


def train(steps: int = 3, offload: bool = True) -> list[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(folder)
        if offload:
            te.enable_offload(model, device=device)  # a trainer does not move a quantised model
        else:
            model.to(device)

        trainer = SFTTrainer(
            model,
            args=SFTConfig(folder, max_steps=steps, logging_steps=1, use_cpu=device == "cpu"),
            train_dataset=load_texts(),
            processing_class=load_tokenizer(),
            peft_config=LoraConfig(target_modules="all-linear"),
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--untouched", action="store_true", help="leave offloading off")
    args = parser.parse_args()
    print("losses:", *train(args.steps, offload=not args.untouched))

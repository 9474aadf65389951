"""Trains a small Llama by DPO against a reference model, with TRL's trainer at its defaults.

Both models go to ``enable_offload``, so the reference leaves the device while the policy trains.
The weights and preferences are random, so nothing is downloaded. For the real job, load the
tokenizer and the two models with ``from_pretrained``, and leave the models on the CPU.

Needs: pip install trl
"""

import argparse
import copy
import tempfile

import tokenizers
import torch
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

import transformer_engine.pytorch as te

WORDS, WIDTH, LENGTH, PAIRS = 256, 256, 8, 8


def load_tokenizer() -> PreTrainedTokenizerFast:
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", eos_token="w2")


def load_model() -> LlamaForCausalLM:
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=6, **sizes))


def load_preferences() -> Dataset:
    def texts() -> list[str]:
        rows = torch.randint(3, WORDS, (PAIRS, LENGTH)).tolist()
        return ["".join(f" w{word}" for word in row) for row in rows]

    return Dataset.from_dict({"prompt": texts(), "chosen": texts(), "rejected": texts()})


def train(steps: int = 3, offload: bool = True) -> list[float]:
    torch.manual_seed(0)
    policy = load_model()
    reference = copy.deepcopy(policy)
    if offload:
        te.enable_offload(policy)
        te.enable_offload(reference)

    with tempfile.TemporaryDirectory() as folder:
        use_cpu = not torch.cuda.is_available()
        trainer = DPOTrainer(
            policy,
            reference,
            args=DPOConfig(folder, max_steps=steps, logging_steps=1, use_cpu=use_cpu),
            train_dataset=load_preferences(),
            processing_class=load_tokenizer(),
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--untouched", action="store_true", help="leave offloading off")
    args = parser.parse_args()
    print("losses:", *train(args.steps, offload=not args.untouched))

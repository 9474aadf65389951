"""Distils a small Llama into a smaller one, and prints the losses.

Both models go to ``enable_offload``, so the loss runs in tiles, and neither's logits exist whole.
The weights and tokens are random, so nothing is downloaded. For the real job, load the two models
with ``from_pretrained``, and leave them on the CPU.

Needs: pip install transformers
"""

import argparse

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import transformer_engine.pytorch as te

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, LENGTH, TEMPERATURE = 8192, 512, 2.0


def load_model(width: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes))


def train(steps: int = 3, offload: bool = True) -> list[float]:
    torch.manual_seed(0)
    student, teacher = load_model(32), load_model(64).eval().requires_grad_(False)
    for model in (student, teacher):
        if offload:
            te.enable_offload(model)
        model.to(DEVICE)

    optimizer = torch.optim.AdamW(student.parameters())
    losses = []
    for _ in range(steps):
        tokens = torch.randint(WORDS, (2, LENGTH), device=DEVICE)
        with torch.no_grad():
            target = F.softmax(teacher(tokens).logits / TEMPERATURE, dim=-1)
        guess = F.log_softmax(student(tokens).logits / TEMPERATURE, dim=-1)
        # With reduction="batchmean" it runs in tiles too, but the loss's last bits may differ.
        loss = F.kl_div(guess, target, reduction="none").sum(-1).mean() * TEMPERATURE**2
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--untouched", action="store_true", help="leave offloading off")
    args = parser.parse_args()
    print("losses:", *train(args.steps, offload=not args.untouched))

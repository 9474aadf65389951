"""Fine-tunes SmolLM2 from transformers under enable_offload, and checks that no bit changes.

With --lora, peft's adapters are trained, and the frozen weights are offloaded too: on a GPU they
stay in host memory and are prefetched.

Needs: pip install transformers peft
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_engine.pytorch as te

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(lora: bool):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(
            model, LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear")
        )
    return model.train()


def fine_tune(model, batches) -> list[torch.Tensor]:
    """Returns the last step's gradients."""
    torch.manual_seed(0)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4)
    for tokens in batches:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        print(f"  loss {loss.item():.6f}")
    return [parameter.grad.cpu() for parameter in trained]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)  # or even two ordinary runs would differ on a GPU
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = AutoTokenizer.from_pretrained(NAME)(topics["assignment"], return_tensors="pt").input_ids
    batches = text.to(device).split(args.length, 1)[: args.steps]

    print("the ordinary run")
    expected = fine_tune(load(args.lora).to(device), batches)

    print("with offloading")
    model = load(args.lora)
    handle = te.enable_offload(
        model, activation_budget="25%", offload_weights=args.lora, device=device
    )
    gradients = fine_tune(model, batches)

    print(handle.report())
    assert all(map(torch.equal, gradients, expected))
    assert handle.report().to_dict()["freed_bytes"] > 0
    print("The gradients are bitwise equal.")


if __name__ == "__main__":
    main()

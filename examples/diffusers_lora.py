"""Trains a LoRA on a small Flux with a frozen T5 text encoder, and prints the losses.

Both models go to ``enable_offload``, so the encoder leaves the device while the transformer trains.
The weights, prompts and latents are random, so nothing is downloaded. For the real job, load the
two models with ``from_pretrained``, and leave them on the CPU.

Needs: pip install diffusers peft transformers
"""

import argparse

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel
from peft import LoraConfig
from transformers import T5Config, T5EncoderModel

import transformer_engine.pytorch as te

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, WORDS, CHANNELS, SIDE, PROMPT = 256, 8192, 16, 16, 32


def load_models() -> tuple[T5EncoderModel, FluxTransformer2DModel]:
    config = T5Config(vocab_size=WORDS, d_model=WIDTH, d_ff=4 * WIDTH, num_layers=4, num_heads=4)
    transformer = FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=2,
        num_single_layers=4,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    )
    return T5EncoderModel(config).eval().requires_grad_(False), transformer.requires_grad_(False)


def train(steps: int = 3, offload: bool = True) -> list[float]:
    torch.manual_seed(0)
    text_encoder, transformer = load_models()
    transformer.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    for model in (text_encoder, transformer):
        if offload:
            te.enable_offload(model)
        model.to(DEVICE)

    optimizer = torch.optim.AdamW([p for p in transformer.parameters() if p.requires_grad])
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(SIDE))] * 2).to(DEVICE)
    losses = []
    for _ in range(steps):
        prompt = text_encoder(torch.randint(WORDS, (1, PROMPT), device=DEVICE)).last_hidden_state
        latents, noise = torch.randn(2, 1, SIDE * SIDE, CHANNELS, device=DEVICE)
        time = torch.rand(1, device=DEVICE)
        velocity = transformer(
            hidden_states=torch.lerp(latents, noise, time),
            encoder_hidden_states=prompt,
            pooled_projections=prompt.mean(1),
            timestep=time,
            img_ids=places,
            txt_ids=places.new_zeros(PROMPT, 3),
        ).sample
        loss = F.mse_loss(velocity, noise - latents)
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

"""Trains a stack of TransformerLayers in a third of the memory, and prints what was moved."""

import torch

import transformer_engine.pytorch as te

layers = torch.nn.ModuleList(
    te.TransformerLayer(128, 512, 4, attention_dropout=0) for _ in range(8)
)
optimizer = torch.optim.AdamW(layers.parameters())
context, sync = te.get_cpu_offload_context(
    enabled=True, model_layers=len(layers), activation_budget="33%"
)
batch = torch.randn(128, 4, 128, device=next(layers.parameters()).device)

for step in range(4):
    hidden = batch
    for layer in layers:
        with context:
            hidden = layer(hidden)
        hidden = sync(hidden)
    loss = hidden.square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")

print(context.report())

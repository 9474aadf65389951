"""A language model too large to compute, and training it on a simulated device of a given size."""

import gc
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

GIB = 2**30
HIDDEN = 1024
ON_DEVICE = {"device": "cuda", "dtype": torch.bfloat16}


class Layer(nn.Module):
    """With ``heads``, what it saves grows with the square of the length."""

    def __init__(self, heads=0):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(HIDDEN, **ON_DEVICE)
        self.up = nn.Linear(HIDDEN, 4 * HIDDEN, **ON_DEVICE)
        self.down = nn.Linear(4 * HIDDEN, HIDDEN, **ON_DEVICE)

    def forward(self, x):
        y = self.norm(x)
        if self.heads:
            y = y.view(len(y), self.heads, -1).transpose(0, 1)
            y = (torch.softmax(y @ y.mT, -1) @ y).transpose(0, 1).reshape(x.shape)
        return x + self.down(nn.functional.gelu(self.up(y)))


class LanguageModel(nn.Module):
    """Without attention, its 24 layers save 480 KiB for each token: 7.5 GiB at 16k."""

    def __init__(self, words=16000, heads=0, depth=24, checkpoints=False):
        super().__init__()
        self.checkpoints = checkpoints
        self.layers = nn.ModuleList(Layer(heads) for _ in range(depth))
        self.head = nn.Linear(HIDDEN, words, bias=False, **ON_DEVICE)

    def forward(self, tokens):
        x = torch.empty(tokens, HIDDEN, **ON_DEVICE, requires_grad=True)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return self.head(x).float().log_softmax(-1).mean()


class Step(NamedTuple):
    tokens: int
    in_flight: int = 1
    updates: bool = False  # the optimizer steps, and the gradients go
    backwards: int = 1  # through the same graph
    ballast: float = 0  # GiB that something else holds throughout
    spike: float = 0  # GiB that something else takes beforehand, and gives back


def forward_and_backward(model, step):
    torch.empty(int(step.spike * GIB), dtype=torch.uint8, device="cuda")
    _ballast = torch.empty(int(step.ballast * GIB), dtype=torch.uint8, device="cuda")
    loss = sum(model(step.tokens) for _ in range(step.in_flight))
    for left in reversed(range(step.backwards)):
        loss.backward(retain_graph=left > 0)


def fits(model, step, optimizer=None):
    """Runs the step. If it runs out of memory, it clears up as a trainer would."""
    try:
        forward_and_backward(model, step)
        if step.updates:
            optimizer.step()
            optimizer.zero_grad()
        return True
    except torch.OutOfMemoryError:
        model.zero_grad()
    gc.collect()
    return False


def outcomes(model, history):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    return [fits(model, step, optimizer) for step in history]

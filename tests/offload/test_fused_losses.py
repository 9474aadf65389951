"""A trainer's own chunked loss, which tiles cannot shrink, keeps the budget from the first step."""

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.support import MIB, Block

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("small_device")]
WIDE, WORDS, TOKENS, CHUNK = 1024, 16384, 1024, 8192


class ChunkedLoss(torch.autograd.Function):
    """The log of the softmax's denominator, a chunk of the words at a time."""

    @staticmethod
    def forward(ctx, hidden, weight):
        parts = [(hidden @ part.t()).float().logsumexp(1) for part in weight.split(CHUNK)]
        total = torch.stack(parts).logsumexp(0)
        ctx.save_for_backward(hidden, weight, total)
        return total

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, total = ctx.saved_tensors
        found = torch.zeros_like(hidden)
        for part in weight.split(CHUNK):
            logits = (hidden @ part.t()).float()
            shares = (logits - total[:, None]).exp()
            weighted = shares * gradient[:, None]
            found += weighted.to(part.dtype) @ part
        return found, None


class Model(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.layers = nn.ModuleList(Block(WIDE, 2 * WIDE) for _ in range(24))
        self.head, self.is_fused = nn.Linear(WIDE, WORDS, bias=False), is_fused

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        if self.is_fused:
            return ChunkedLoss.apply(x, self.head.weight).mean()
        return self.head(x).logsumexp(1).mean()


def train(is_fused):
    """Returns the budget's excess over each step's peak, and the weights that were then away."""
    with torch.device("meta"):
        model = Model(is_fused).requires_grad_(False)
    weights = sum(each.nbytes for each in model.parameters())
    budget, steps = torch.cuda.memory_allocated() + weights + 112 * MIB, []
    with te.enable_offload(model.to_empty(device="cpu"), device="cuda", memory_budget=budget) as on:
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            model(torch.zeros(TOKENS, WIDE, device="cuda", requires_grad=True)).backward()
            report = on.report().to_dict()
            steps.append(
                (budget - torch.cuda.max_memory_allocated(), report["streamed_weight_bytes"])
            )
    assert not report["warnings"] and not report["memory"]["tiles_layers"]
    return zip(*steps)


def test_the_weights_make_way_for_it_and_then_only_as_far_as_it_needs():
    spare, away = train(is_fused=True)
    assert min(spare) >= 0 and away[0] > away[-1] > 0


def test_they_come_back_if_the_loss_runs_in_tiles():
    spare, away = train(is_fused=False)
    assert min(spare) >= 0 and away[-1] == 0

"""A small layer with a mixture of experts, made of this package's parts."""

import torch
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from tests.support import DEVICE, WIDTH


class Mixture(nn.Module):
    """Its router adds noise, so the routing changes in each call.

    With a ``share`` below 1 it keeps only that much of the choices, as one expert-parallel rank
    does, and the size of all that the experts save changes too.
    """

    share = 1.0

    def __init__(self, width=WIDTH, inner=WIDTH, experts=4, topk=2, pads=False, **options):
        super().__init__()
        options |= {"device": options.get("device", DEVICE)}
        self.topk = topk
        self.norm = te.RMSNorm(width, device=options["device"], dtype=options.get("dtype"))
        self.router = te.Linear(width, experts, bias=False, **options)
        self.fc1 = te.GroupedLinear(experts, width, 2 * inner, name="fc1", **options)
        self.fc2 = te.GroupedLinear(experts, inner, width, name="fc2", bias=False, **options)
        self.pad = te.Fp8Padding(experts, 16 if pads else 1)
        self.unpad = te.Fp8Unpadding(experts, 16 if pads else 1)

    def route(self, tokens):
        logits = self.router(tokens).float()
        scores = logits.detach() + torch.randn_like(logits) + torch.randn_like(logits[0])
        mask = scores >= scores.topk(self.topk).values[:, -1:]
        return logits.softmax(-1), mask & (torch.rand_like(scores) < self.share)

    def dispatch(self, tokens):
        return tokens

    def forward(self, x):
        tokens = self.norm(x)
        probs, mask = self.route(tokens)
        splits = mask.sum(0).tolist()
        rows, row_id_map = te.moe_permute(self.dispatch(tokens), mask, sum(splits))
        rows, padded = self.pad(rows, splits)
        gate, up = self.fc1(rows, padded).chunk(2, -1)
        rows = self.unpad(self.fc2(F.silu(gate) * up, padded), splits)
        return x + te.moe_unpermute(rows, row_id_map, probs)

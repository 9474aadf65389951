"""Defines the demo's model, a GPT over bytes, and its training loop."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import pytorch as te

_VOCABULARY = 256


class Size(NamedTuple):
    layers: int
    hidden: int
    heads: int
    sequence: int
    batch: int
    learning_rate: float


FOR_CPU = Size(layers=12, hidden=128, heads=4, sequence=256, batch=8, learning_rate=1e-3)
FOR_GPU = Size(layers=16, hidden=1024, heads=8, sequence=2048, batch=4, learning_rate=3e-4)


class GPT(nn.Module):
    def __init__(self, size: Size, device: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, size.hidden, device=device)
        self.angles = te.RotaryPositionEmbedding(size.hidden // size.heads)(size.sequence).to(
            device
        )
        options: dict[str, Any] = {
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "device": device,
        }
        self.layers = nn.ModuleList(
            te.TransformerLayer(
                size.hidden, 4 * size.hidden, size.heads, attn_input_format="bshd", **options
            )
            for _ in range(size.layers)
        )
        self.norm = te.LayerNorm(size.hidden, device=device)
        self.head = nn.Linear(size.hidden, _VOCABULARY, device=device)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles)
        return self.head(self.norm(x))


class Trainer:
    """Trains the demo's model. The same arguments give the same weights and the same batches."""

    def __init__(self, corpus: bytes, size: Size, device: str, fp8: bool) -> None:
        torch.manual_seed(0)
        self.model = GPT(size, device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), size.learning_rate)
        repeated = (
            corpus * (size.sequence // len(corpus) + 2) if len(corpus) <= size.sequence else corpus
        )
        self._text = torch.frombuffer(bytearray(repeated), dtype=torch.uint8)
        self._size, self._device, self._fp8 = size, device, fp8

    def step(self, index: int) -> float:
        """Trains on the batch of this number, and returns its loss."""
        tokens = self._batch(index)
        with self._precision(), te.fp8_autocast(enabled=self._fp8):
            logits = self.model(tokens[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda")

    def _batch(self, index: int) -> Tensor:
        generator, length = torch.Generator().manual_seed(index), self._size.sequence + 1
        starts = torch.randint(
            len(self._text) - length + 1, (self._size.batch, 1), generator=generator
        )
        return self._text[starts + torch.arange(length)].long().to(self._device)

"""A small language model, and running programs on it with and without tiles."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from tests.support import DEVICE, MIB, WIDTH, Block, assert_same, gradients
from transformer_engine.pytorch.offload.tiling.evaluation import Evaluation

WORDS, INNER = 400, 160
BATCH = 2, 150  # four tiles, of which one spans both sequences and the last is longer


class Tiny(nn.Module):
    def __init__(self, layer=None, head=None, words=WORDS, depth=2):
        super().__init__()
        self.embed = nn.Embedding(words, WIDTH)
        self.layers = nn.ModuleList(layer() if layer else Block(inner=INNER) for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = head or nn.Linear(WIDTH, words)
        self.to(DEVICE)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class Gated(nn.Module):
    """A layer whose forward is ``body(self, x)``, with parts that no name gives away."""

    def __init__(self, body=None):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER, bias=False)
        self.c, self.n = nn.Linear(INNER, WIDTH), nn.RMSNorm(WIDTH)
        self.gain = nn.Parameter(torch.rand(1, 1, WIDTH))
        self.body = body or (lambda self, x: x + self.c(self.inner(x)))

    def inner(self, x):
        y = self.n(x)
        return F.silu(self.a(y)) * self.b(y)

    def forward(self, x):
        return self.body(self, x)


def tokens(*shape, words=WORDS):
    return torch.randint(words, shape or BATCH, device=DEVICE)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def one_step(model):
    ids = tokens()
    loss = cross_entropy(model(ids), ids)
    loss.backward()
    return loss.detach()


@contextlib.contextmanager
def tight(model, **options):
    """A budget that nothing meets, so that all is tiled as finely as it can be.

    Yields a list, of the shape of each deferred tensor that comes to be built.
    """
    shapes, build = [], Evaluation._materialize

    def noting(evaluation, sources):
        whole = build(evaluation, sources)
        shapes.append(whole.shape)
        return whole

    with warnings.catch_warnings(), mock.patch.object(Evaluation, "_materialize", noting):
        warnings.filterwarnings("ignore", ".*memory_budget .*")
        with te.enable_offload(model, memory_budget=MIB, **options):
            yield shapes


def check_tiles(program, model=None, steps=1, compare=assert_same, **options):
    """Runs ``program(model)`` on an untouched copy and a tiled one. Returns what that built."""
    model, outcomes = model or Tiny(), []
    for is_tiled in (False, True):
        twin = copy.deepcopy(model)
        torch.manual_seed(1)
        with tight(twin, **options) if is_tiled else contextlib.nullcontext() as shapes:
            outcomes.append([[program(twin), gradients(twin)] for _ in range(steps)])
    compare(outcomes[1], outcomes[0])
    assert shapes, "nothing was deferred"
    return shapes


def most_rows(shapes, width):
    """Of any tensor of about that width that was built."""
    wide = [shape for shape in shapes if len(shape) > 1 and shape[-1] >= width]
    return max((shape[:-1].numel() for shape in wide), default=0)

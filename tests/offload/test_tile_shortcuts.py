"""What tiles leave out: casts that cancel, and second runs of a norm."""

import functools

import pytest
import torch
from torch import nn

from tests.offload.tiles import Tiny, check_tiles, one_step, tight, tokens
from tests.support import DEVICE, WIDTH
from transformer_engine.pytorch.offload.tiling import shortcuts
from transformer_engine.pytorch.offload.tiling.evaluation import Evaluation


class Adapted(nn.Module):
    """A frozen 16-bit matrix with a float32 adapter, which casts its input as peft's do."""

    def __init__(self, between):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, bias=False).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
        self.between = between

    def forward(self, x):
        return self.base(x) + self.up(self.between(self.down, x)) * 0.5


class Layer(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.parts = nn.ModuleList(Adapted(between) for _ in range(3))

    def forward(self, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = x.tanh().bfloat16()
            q, k, v = (part(y).cumsum(1).bfloat16() for part in self.parts)  # which mixes rows
            return x + q * k.sigmoid() + self.parts[0](v.sin())


def used_twice(down, x):
    wide = x.float()
    return down(wide) * wide[..., :8].bfloat16()


def hooked(down, x):
    wide = x.float()
    wide.register_hook(lambda gradient: gradient * 8)
    return down(wide)


# Each with whether its casts cancel.
BETWEEN = {
    "up and down": (lambda down, x: down(x.float()), True),
    "of a slice": (lambda down, x: down(torch.cat([x, x], -1)[..., 3 : 3 + WIDTH].float()), True),
    "with arithmetic between": (lambda down, x: down(x.float() * 1.001), False),
    "from the other 16-bit type": (lambda down, x: down(x.half().float()), False),
    "with another reader": (used_twice, False),
}


@pytest.mark.parametrize("form", BETWEEN)
def test_casts_are_skipped_only_if_they_cancel(form, monkeypatch):
    between, cancels = BETWEEN[form]
    skipped, uncast = [], shortcuts.uncast
    monkeypatch.setattr(shortcuts, "uncast", lambda tile: skipped.append(1) or uncast(tile))
    check_tiles(one_step, Tiny(lambda: Layer(between)))
    assert bool(skipped) == cancels


def test_a_hook_between_the_casts_still_changes_the_gradient():
    is_close = functools.partial(torch.testing.assert_close, rtol=0.05, atol=2e-3)
    check_tiles(one_step, Tiny(lambda: Layer(hooked)), compare=is_close)


def test_adapted_matrices_share_one_copy_of_their_input(monkeypatch):
    built, build = [], Evaluation._materialize

    def noting(evaluation, sources):
        built.extend(op.name for op in evaluation.program.ops)
        return build(evaluation, sources)

    monkeypatch.setattr(Evaluation, "_materialize", noting)
    model = Tiny(lambda: Layer(BETWEEN["up and down"][0]), depth=1)
    with tight(model):
        model(tokens())
    assert built.count("aten.tanh.default") == 2, "for the first matrix, and for the other two"

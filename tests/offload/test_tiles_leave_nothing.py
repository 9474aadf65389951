"""However a tiled step ends, nothing of its graph outlives the tensors that the user holds."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.offload.tiles import Gated, Tiny, cross_entropy, tight, tokens
from transformer_engine.pytorch.offload.tiling.backward import TiledBackward
from transformer_engine.pytorch.offload.tiling.nodes import GradientRouter


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def hooked(self, x):
    inner = self.inner(x)
    inner.register_hook(lambda gradient: None)
    return x + self.c(inner)


def written(self, x):
    inner = self.inner(x)
    inner[:, 0] = 0
    return x + self.c(inner.relu_())


BODIES = {
    "plain": None,
    "a custom Function": lambda self, x: x + self.c(Doubled.apply(self.inner(x))),
    "a view for one": lambda self, x: x + self.c(Doubled.apply(self.inner(x).view(2, 150, -1))),
    "a hook": hooked,
    "a write": written,
    "a checkpoint": lambda self, x: x + checkpoint(self.c, self.inner(x), use_reentrant=False),
}


def running_out_of_memory_at(number):
    def ending(loss, monkeypatch):
        run, calls = TiledBackward.run, []

        def failing(*args):
            calls.append(None)
            if len(calls) == number:
                raise torch.OutOfMemoryError
            return run(*args)

        monkeypatch.setattr(TiledBackward, "run", failing)
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()

    return ending


ENDINGS = {
    "backward": lambda loss, _: loss.backward(),
    "retained": lambda loss, _: loss.backward(retain_graph=True),
    "no backward": lambda loss, _: None,
    "a failure in the loss": running_out_of_memory_at(1),
    "a failure in a layer": running_out_of_memory_at(2),
}


@pytest.mark.long
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("body", BODIES)
def test_the_graph_is_freed(body, ending, monkeypatch):
    flows, make = [], GradientRouter.__init__

    def noting(flow, host):
        flows.append(weakref.ref(flow))
        make(flow, host)

    monkeypatch.setattr(GradientRouter, "__init__", noting)
    model, ids = Tiny(lambda: Gated(BODIES[body])), tokens()
    with tight(model), torch.autograd.set_multithreading_enabled(False):
        ENDINGS[ending](cross_entropy(model(ids), ids), monkeypatch)
        torch.ones((), requires_grad=True).sin().backward()  # it empties autograd's queue
        gc.collect()
        assert flows and not any(flow() for flow in flows)

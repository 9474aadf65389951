"""A small model whose weights, gradients and optimizer state can all leave, and loops for it."""

import contextlib
import copy
import threading
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import transformer_engine.pytorch as te
from tests.support import DEVICE, MIB, Block, assert_same

WIDE = 192  # a weight of 144 KiB, just enough to move
WEIGHT = WIDE * WIDE * 4


class Deep(nn.Module):
    """On the CPU. Its head is tied to its embedding."""

    def __init__(self, layer=lambda: Block(WIDE, WIDE), depth=5):
        super().__init__()
        self.embed = nn.Embedding(WIDE, WIDE)
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.head = nn.Linear(WIDE, WIDE, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.05)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).float(), ids.roll(1))

    def weight(self, layer=2):
        return self.layers[layer].mlp[0].weight


def batch(rows=16):
    return torch.randint(WIDE, (rows,), device=DEVICE)


def on_host(structure):
    """A snapshot."""
    return tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), structure)


def train(model, optimizer, steps=2, microbatches=2, clip=0.1, rows=16):
    """Returns the losses, the norms, and all that there is at the end."""
    figures = []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(microbatches):
            figures.append(model(batch(rows)))
            figures[-1].backward()
        if clip:
            figures.append(nn.utils.clip_grad_norm_(model.parameters(), clip))
        optimizer.step()
    return on_host([figures, everything(model, optimizer)])


def everything(model, optimizer=None):
    state = {} if optimizer is None else optimizer.state_dict()["state"]
    return [[(each, each.grad) for each in model.parameters()], state]


@contextlib.contextmanager
def reading(model, optimizer):
    """Has another thread read weights, gradients and state meanwhile. Yields what it finds.

    Torch itself crashes if one thread gets ``.grad`` while another sets it, so the gradients are
    handed over before each step. ``.data`` is taken first, in one step under the GIL, because a
    call that has begun on an ordinary weight is not seen when that weight starts to be offloaded.
    """
    seen, stop, gradients = [], threading.Event(), {}

    def hand_over(*_):
        gradients.update({weight: weight.grad for weight in model.parameters()})

    def read():
        try:
            while not seen or not stop.wait(0.001):
                for weight in list(model.parameters()):
                    state = list(optimizer.state.get(weight, {}).values())
                    tensors = (
                        weight.data,
                        weight,
                        weight.detach(),
                        gradients.get(weight),
                        *state[-1:],
                    )
                    seen.extend(t.norm().item() for t in tensors if t is not None)
        except Exception as error:
            seen.append(error)

    hand_over()
    thread = threading.Thread(target=torch.no_grad()(read))
    thread.start()
    try:
        with optimizer.register_step_pre_hook(hand_over):
            yield seen
    finally:
        stop.set()
        thread.join()
    if isinstance(seen[-1], Exception):
        raise seen[-1]


@contextlib.contextmanager
def all_away(model, **options):
    """A budget that nothing meets, so that all leaves that can."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*memory_budget .*")
        warnings.filterwarnings("ignore", "Offloading is on")
        with te.enable_offload(model, device=DEVICE, memory_budget=MIB, **options) as handle:
            yield handle


def check_state(program, model=None, **options):
    """Runs ``program(model)`` on an untouched copy and on one that streams. Returns its report."""
    model = model or Deep()
    torch.manual_seed(1)
    expected = on_host(program(copy.deepcopy(model).to(DEVICE)))
    twin = copy.deepcopy(model)
    with all_away(twin, **options) as handle:
        torch.manual_seed(1)
        assert_same(on_host(program(twin)), expected)
        report = handle.report().to_dict()
    assert report["streamed_weight_bytes"] > 0, "no weight was streaming at the end"
    return report

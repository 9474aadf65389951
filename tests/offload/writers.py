"""Ways to write a tensor with no version counted, and layers that do so."""

import ctypes

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DEVICE, simcuda

WIDE = 192  # with as many rows, an activation or a weight is just large enough to move


def through_data(tensor):
    tensor.data[..., 5:9].mul_(0.5).add_(0.25)


def through_an_alias(tensor):
    tensor.detach()[..., 5:9].data.mul_(0.5).add_(0.25)


def by_assignment(tensor):
    tensor.data = tensor.data.sign()


def through_numpy(tensor):
    tensor.detach().numpy()[..., 5:9] = 0.25


def through_its_storage(tensor):
    first = tensor.storage_offset() * tensor.itemsize
    tensor.untyped_storage()[first + 20 : first + 36].fill_(0)


def through_a_pointer(tensor):
    """Stands for a hand-written kernel. The simulator's device memory is the host's."""
    ctypes.memset(tensor.data_ptr() + 20, 0, 16)


# An operator does these, so a dispatch mode can see them.
SEEN = [through_data, through_an_alias, by_assignment]
UNSEEN = [through_a_pointer] * (DEVICE == "cpu" or simcuda is not None)
UNSEEN += [through_numpy, through_its_storage] * (DEVICE == "cpu")


class Writing(nn.Module):
    """A layer that writes one of its tensors, in each call from the ``first`` on."""

    OF_ONE_CALL = (
        *("a product before its use", "a product after its use"),
        *("a saved result", "a norm's input", "an addend"),
    )
    TARGETS = (
        *OF_ONE_CALL,
        "a weight after its use",
        "a bias",
        "a gain",
        "a buffer",
        "a kept result",
    )

    def __init__(self, write, target, first=1):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDE),
            nn.Linear(WIDE, WIDE),
            nn.Linear(WIDE, WIDE),
        )
        self.register_buffer("mean", torch.rand(WIDE))
        self.write, self.target, self.first, self.calls, self.kept = write, target, first, 0, None

    def at(self, target, tensor):
        if target == self.target and self.calls >= self.first:
            self.write(tensor)

    def forward(self, x):
        self.calls += 1
        x, addend = x * 1.5, x.detach().flip(0)
        hidden = self.up(self.norm(x) - self.mean) + addend
        self.at("a product before its use", hidden)
        gate = torch.sigmoid(F.gelu(hidden))
        y = self.down(gate)
        self.at("a product after its use", hidden)
        self.at("a saved result", gate)
        self.at("a norm's input", x)
        self.at("an addend", addend)
        self.at("a weight after its use", self.up.weight)
        self.at("a bias", self.up.bias)
        self.at("a gain", self.norm.weight)
        self.at("a buffer", self.mean)
        self.kept = gate if self.target == "a kept result" else None
        return y + x

    def after_forward(self):
        """Writes what it has kept, and lets go of it."""
        kept, self.kept = self.kept, None
        self.at("a kept result", kept)

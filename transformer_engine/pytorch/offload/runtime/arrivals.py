"""Tells models that are still on the host when FSDP2 takes them to a GPU.

It never calls their ``to()``. By the first forward it would have put all the shards on the device,
and a trainer that resumes all the optimizer's state.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn

from ..._torch import fsdp_shards, optimizer_calls, patches

Follow = Callable[[Sequence[nn.Module]], None]  # takes the modules that are being sharded, if any


def has_other_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


class Arrivals(optimizer_calls.OptimizerWatcher):
    """Owns the list of those models. Each looks for itself where its weights now are."""

    def __init__(self) -> None:
        self._expected: weakref.WeakKeyDictionary[object, weakref.WeakMethod[Follow]]
        self._expected = weakref.WeakKeyDictionary()

    def expect(self, user: object, follow: Follow) -> None:
        if has_other_ranks() and torch.distributed.is_available():
            self._expected[user] = weakref.WeakMethod(follow)
            fsdp_shards.watch(self)
            optimizer_calls.watch(self)

    def forget(self, user: object) -> None:
        with contextlib.suppress(KeyError):
            del self._expected[user]
        if not self._expected:
            patches.release(self)

    def before_sharding(self, modules: Sequence[nn.Module]) -> None:
        for follow in filter(None, [ref() for ref in self._expected.values()]):
            follow(modules)

    def before_others_hear(self) -> None:
        """Shards that were made on the meta device have been given their values by now."""
        self.before_sharding(())

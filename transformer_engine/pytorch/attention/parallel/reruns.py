"""Gives a checkpoint's second run the groups of its first, though they have been rebound since.

Each checkpoint keeps the groups that each attention module had whenever it was asked inside it.
The second run gets those, in the same order.
"""

from collections import Counter
from collections.abc import Hashable

import torch.distributed as dist
from torch import nn

from ..._torch import checkpoint_calls
from .groups import Groups

_ATTRIBUTE = "_transformer_engine_groups"


class _GroupTape:
    """Records the groups of each module in one checkpoint."""

    def __init__(self) -> None:
        self.groups: dict[nn.Module, list[Groups | None]] = {}
        self._run: Hashable = None
        self._played: Counter[nn.Module] = Counter()

    def play(self, module: nn.Module, run: Hashable) -> Groups | None:
        if run != self._run:
            self._run, self._played = run, Counter()
        recorded, index = self.groups[module], self._played[module]
        self._played[module] += 1
        return recorded[min(index, len(recorded) - 1)]


def as_in_first_run(module: nn.Module, groups: Groups | None) -> Groups | None:
    """Returns ``groups``, which the module has now, unless a checkpoint is repeating a call.

    Having no group is recorded too, since one may be bound before backward.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return groups
    around = checkpoint_calls.enclosing()
    tape = getattr(around.repeated, _ATTRIBUTE, None)
    if tape is not None and module in tape.groups:
        groups = tape.play(module, around.run)
    for checkpoint in around.first_runs:
        tape = vars(checkpoint).setdefault(_ATTRIBUTE, _GroupTape())
        tape.groups.setdefault(module, []).append(groups)
    return groups

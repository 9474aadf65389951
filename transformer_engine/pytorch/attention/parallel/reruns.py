"""Gives a checkpoint's second run the groups of its first, though they have been rebound since.

Each checkpoint keeps the groups that each attention module had whenever it was asked inside it.
The second run gets those, in the same order.
"""

import torch.distributed as dist
from torch import nn

from ..._torch import checkpoint_calls
from ...call_tape import CallTape
from .groups import Groups

_ATTRIBUTE = "_transformer_engine_groups"


def as_in_first_run(module: nn.Module, groups: Groups | None) -> Groups | None:
    """Returns ``groups``, which the module has now, unless a checkpoint is repeating a call.

    Having no group is recorded too, since one may be bound before backward.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return groups
    around = checkpoint_calls.enclosing()
    tape = getattr(around.repeated, _ATTRIBUTE, None)
    if tape is not None and module in tape.calls:
        recorded = tape.calls[module]
        groups = recorded[min(tape.next_index(module, around.run), len(recorded) - 1)]
    for checkpoint in around.first_runs:
        vars(checkpoint).setdefault(_ATTRIBUTE, CallTape()).record(module, groups)
    return groups

"""Makes ``other.data = tensor`` work when that tensor's values are away.

torch tells neither a guard nor a stand-in of it, and ``other`` would get a placeholder or no memory
at all. So the values come first. They then stay, as they do for anyone who holds them.
"""

import torch
from torch import Tensor

from ..._torch import checks, subclasses
from ..._torch.transforms import unobserved
from . import guard, offloaded_param
from .offloaded_tensor import OffloadedTensor


def watch(where: torch.device) -> None:
    """From now on, in the whole process. It may be repeated."""
    checks.OFFLOADED_WEIGHTS.require()
    subclasses.watch_data_assignments(where.type, _prepare)


def _prepare(source: Tensor) -> None:
    if isinstance(source, (OffloadedTensor, guard.Guard)):
        _give_memory(source)


@unobserved
def _give_memory(source: Tensor) -> None:
    if type(source) is OffloadedTensor:
        source.take_memory()
    elif (handle := offloaded_param.handle_of(source)) is not None:
        handle.queue.touch([handle])
        handle.show()
        handle.record_write()  # the other tensor counts its own versions
    else:
        guard.lift_plain_guard(source)

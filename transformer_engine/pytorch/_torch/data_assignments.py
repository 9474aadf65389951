"""Lets the engine hear of ``tensor.data = source``, for which torch has no hook.

The only operator in such an assignment is a check of the two tensors, so its kernel is replaced
while something watches.
"""

import functools
import threading
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from . import checks, patches, private


class AssignmentWatcher(Protocol):
    def before_data_assignment(self, tensor: Tensor, source: Tensor) -> None: ...


class _Assigning(threading.local):
    is_assigning = False


_thread = _Assigning()
_refused_classes: set[type] = set()


def watch(watcher: AssignmentWatcher, device_type: str) -> None:
    """Tells ``watcher`` of each assignment, until it dies or is given to ``patches.release``."""
    _data_check(device_type).add_user(watcher)


def assign_unheard(tensor: Tensor, source: Tensor) -> None:
    """Does ``tensor.data = source`` for the engine, which only moves the tensor's values."""
    try:
        _thread.is_assigning = True
        private.tensor_data.__set__(tensor, source)
    finally:
        _thread.is_assigning = False


def refuse_as_data(cls: type, device_type: str) -> None:
    """Makes ``other.data = source`` raise if only the source is of this wrapper class.

    Torch would leave ``other`` with no memory, and crash at its next use.
    """
    _refused_classes.add(cls)
    if device_type in ("cpu", "cuda"):
        _data_check(device_type).add_user(cls)


@functools.cache
def _data_check(device_type: str) -> patches.Patch:
    check = private.check_data_assignment

    def kernel(tensor: Tensor, source: Tensor) -> bool:
        if any(isinstance(source, cls) and not isinstance(tensor, cls) for cls in _refused_classes):
            return False
        with private.no_torch_function_at_all():
            is_allowed = check._op_dk(private.COMPOSITE_KEY, tensor, source)
        if is_allowed and source is not tensor and not _thread.is_assigning:
            for user in [user for user in patch.users if user not in _refused_classes]:
                user.before_data_assignment(tensor, source)  # type: ignore[attr-defined]
        return is_allowed

    @patches.Patch
    def patch() -> Iterator[None]:
        library = torch.library.Library("aten", "IMPL")
        for key in (f"Autograd{device_type.upper()}", device_type.upper()):
            library.impl(check, kernel, key)
        yield
        library._destroy()

    return patch


@checks.behaviour(
    "an assignment to .data is heard before it is made", checks.OFFLOADING, checks.FP8_WEIGHTS
)
def _check_assignments() -> bool:
    tensor, source, heard = checks.tiny(), checks.tiny() + 1, []

    class Assignments:
        def before_data_assignment(self, target: Tensor, value: Tensor) -> None:
            if value is source:
                heard.append(target.tolist())

    listener = Assignments()
    try:
        watch(listener, "cpu")
        tensor.data = source
    finally:
        patches.release(listener)
    return heard == [[[1, 1], [1, 1]]] and tensor.data_ptr() == source.data_ptr()

"""Lets the engine hear when Python code takes a tensor's address, as a kernel's launcher does."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from . import patches
from .compiler import never_compiled

_NAMES = "data_ptr", "untyped_storage"
_OURS = __name__.partition(".")[0]


class AddressWatcher(Protocol):
    def before_address_is_taken(self, tensor: Tensor) -> None: ...


def watch(watcher: AddressWatcher) -> None:
    """Tells ``watcher`` of all calls but this package's. See ``patches.release``."""
    _methods.add_user(watcher)


def is_our_call(on_the_way: Collection[str] = ()) -> bool:
    """Returns whether this package made the call, looking past the functions ``on_the_way``.

    It always looks past those that only hear of a call: ``pass_on`` and ``__torch_dispatch__``.
    """
    skipped = "pass_on", "__torch_dispatch__", *on_the_way
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in skipped:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_OURS)


@patches.Patch
def _methods() -> Iterator[None]:
    for name in _NAMES:
        setattr(Tensor, name, _telling(getattr(torch._C.TensorBase, name)))
    yield
    for name in set(_NAMES) & set(vars(Tensor)):
        delattr(Tensor, name)


def _telling(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @never_compiled
    @functools.wraps(method)
    def pass_on(tensor: Tensor) -> Any:
        if not is_our_call():
            watchers: Any = list(_methods.users)
            for watcher in watchers[:1]:  # they all do the same
                watcher.before_address_is_taken(tensor)
        return method(tensor)

    return pass_on

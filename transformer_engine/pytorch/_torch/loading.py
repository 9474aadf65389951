"""Lets the engine take each tensor that ``torch.load`` makes, before it reads the next.

The loader keeps every storage until it ends, so each is taken out of its records. If torch no
longer makes tensors in this way, they are ordinary ones.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from . import patches, private, tensor_state


class Taken(Protocol):
    """The values of one storage that the engine has taken."""

    def view(self, dtype: torch.dtype, offset: int, size: Any, stride: Any) -> Tensor | None:
        """Returns a tensor on them, or None to have torch make one on ``storage``."""

    def storage(self) -> torch.UntypedStorage:
        """Returns them in an ordinary storage."""


Take = Callable[[torch.UntypedStorage], Taken | None]


class LoadWatcher(Protocol):
    def before_file(self, nbytes: int) -> Take | None:
        """May return a function that is offered each storage of a file of this size."""


def watch(watcher: LoadWatcher) -> None:
    """Tells ``watcher`` of this process's loads, until it dies or ``patches.release`` has it."""
    _loader.add_user(watcher)


class _TakenStorage(torch.storage.TypedStorage):
    """The loader's record of such a storage, which takes it back if anyone else asks for it."""

    taken: Taken

    def __getattr__(self, name: str) -> Any:
        if name != "_untyped_storage":
            raise AttributeError(name)
        self._untyped_storage, self.__class__ = self.taken.storage(), torch.storage.TypedStorage  # type: ignore[assignment]
        del self.taken
        return self._untyped_storage


class _Loading(threading.local):
    takers: Sequence[Take] = ()


_thread = _Loading()


def _offer(record: Any) -> None:
    storage = record._untyped_storage
    is_free = not (tensor_state.tensors_sharing(storage) or record.dtype.is_complex)
    for take in _thread.takers if is_free else ():
        if (taken := take(storage)) is not None:
            record.taken, record.__class__ = taken, _TakenStorage
            del record._untyped_storage
            return


@patches.Patch
def _loader() -> Iterator[None]:
    load = private.find("torch.serialization:_load", "loading under memory_budget")
    rebuild = private.find("torch._utils:_rebuild_tensor", "loading under memory_budget")

    @functools.wraps(load)
    def watched_load(file: Any, *args: Any, **kwargs: Any) -> Any:
        nbytes = max(map(file.get_record_offset, file.get_all_records()))  # the last is a few bytes
        users: list[Any] = list(_loader.users)
        outer = _thread.takers
        try:
            _thread.takers = list(filter(None, (user.before_file(nbytes) for user in users)))
            return load(file, *args, **kwargs)
        finally:
            _thread.takers = outer

    @functools.wraps(rebuild)
    def watched_rebuild(record: Any, offset: int, size: Any, stride: Any) -> Tensor:
        if _thread.takers and type(record) is torch.storage.TypedStorage:
            _offer(record)
        is_taken = type(record) is _TakenStorage
        tensor = record.taken.view(record.dtype, offset, size, stride) if is_taken else None
        return rebuild(record, offset, size, stride) if tensor is None else tensor

    with contextlib.ExitStack() as undo:
        for change in (
            patches.replaced(torch.serialization, "_load", watched_load),
            patches.replaced(torch._utils, "_rebuild_tensor", watched_rebuild),
        ):
            next(change)
            undo.callback(next, change, None)
        yield


# A data loader's worker may load each of its samples, and cannot use its parent's GPU.
os.register_at_fork(after_in_child=_loader.users.clear)

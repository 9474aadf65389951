"""Lets the engine hear that ``torch.save`` is about to empty a file, which it may be reading."""

import functools
import os
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from . import patches, private


class SaveWatcher(Protocol):
    def before_overwriting(self, path: str | os.PathLike[str]) -> None: ...


def watch(watcher: SaveWatcher) -> None:
    """Tells ``watcher`` of each save, until it dies or is given to ``patches.release``."""
    _writer.add_user(watcher)


@patches.Patch
def _writer() -> Iterator[None]:
    open_writer = private.find("torch.serialization:_open_zipfile_writer", "offloading weights")

    @functools.wraps(open_writer)
    def watched(target: Any) -> Any:
        users: list[Any] = list(_writer.users) if isinstance(target, str | os.PathLike) else []
        for user in users:
            user.before_overwriting(target)
        return open_writer(target)

    yield from patches.replaced(torch.serialization, "_open_zipfile_writer", watched)

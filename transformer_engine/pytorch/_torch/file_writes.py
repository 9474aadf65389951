"""Lets the engine hear that this process is about to write a file, which it may be reading.

Python announces each file that it opens to its audit hooks, whichever library asks. ``torch.save``
opens a path in C++, so it is wrapped.
"""

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from . import patches, private
from .compiler import never_compiled

File = str | bytes | os.PathLike[str] | int  # a path, or a descriptor
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class WriteWatcher(Protocol):
    def before_overwriting(self, file: File) -> None:
        """Runs on the writer's thread. If it raises, so does the writer, and the file is kept."""


def watch(watcher: WriteWatcher) -> None:
    """Tells ``watcher`` of each such file, until it dies or is given to ``patches.release``."""
    _add_audit_hook()
    _torch_save.add_user(watcher)


def _announce(file: File) -> None:
    watchers: list[Any] = list(_torch_save.users)
    for watcher in watchers:
        watcher.before_overwriting(file)


def _announce_in_each_directory(path: str) -> None:
    """The hook is not told of ``dir_fd``, so a relative path may start at any open directory."""
    if _torch_save.users and not os.path.isabs(path):
        for descriptor in os.listdir("/proc/self/fd"):
            _announce(f"/proc/self/fd/{descriptor}/{path}")


@functools.cache
def _add_audit_hook() -> None:
    """Adds it once, since Python cannot remove one. With no watcher it does nothing."""

    @never_compiled
    def hear(event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and args[2] & _WRITING) or event == "os.truncate":
            _announce(args[0])
            if event == "open" and args[1] is None:  # as only os.open has it
                _announce_in_each_directory(os.fsdecode(args[0]))

    sys.addaudithook(hear)


@patches.Patch
def _torch_save() -> Iterator[None]:
    open_writer = private.find("torch.serialization:_open_zipfile_writer", "offloading weights")

    @functools.wraps(open_writer)
    def watched(target: Any) -> Any:
        if isinstance(target, str | os.PathLike):
            _announce(target)
        return open_writer(target)

    yield from patches.replaced(torch.serialization, "_open_zipfile_writer", watched)

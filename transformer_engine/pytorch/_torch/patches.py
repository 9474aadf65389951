"""Keeps each process-wide change to torch in place for only as long as something uses it."""

import weakref
from collections.abc import Callable, Iterator

_all: list["Patch"] = []


class Patch:
    """One change to torch, with the objects that need it.

    It decorates a generator that makes the change, yields, and then undoes it. A user that merely
    dies undoes nothing, because the collector may run while torch is looping over its hooks. So a
    change must do no harm while it has no users.
    """

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self._change = change
        self._in_place: Iterator[None] | None = None
        _all.append(self)

    def add_user(self, user: object) -> None:
        """Makes the change, unless it is in place already."""
        self.users.add(user)
        if self._in_place is None:
            change = self._change()
            next(change)
            self._in_place = change

    def undo(self) -> None:
        if self._in_place is not None:
            change, self._in_place = self._in_place, None
            next(change, None)


def release(user: object) -> None:
    """Undoes each change that has no other user than this one."""
    for patch in _all:
        patch.users.discard(user)
        if not patch.users:
            patch.undo()


def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute, yields, and restores it unless another library has since wrapped it."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    yield
    if vars(owner)[name] is value:
        setattr(owner, name, original)

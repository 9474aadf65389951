"""Undoes what a trial run of the user's Python did to the program's own objects.

A layer may count its calls, fill a cache, or append a loss to a global list. It must seem to have
run only once, and no fake tensor may stay behind.
"""

import dis
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Collection
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor

from ..._torch import fake_calls

_TRUSTED = {"torch", "numpy", "sympy", *sys.stdlib_module_names}  # none keeps the user's state
_DEPTH = 3  # of the attributes and items that are followed from a function's own variables
_MOST_FOLLOWED = 256  # of one container's items
_ABSENT = object()


class CannotUndo(BaseException):
    """Stops the run before it does something lasting. No ``except Exception`` catches it."""


class SideEffects:
    """Snapshots all that each function of this thread can reach, just before that function runs."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, Any], object] = {}
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        self._undo.append(functools.partial(random.setstate, random.getstate()))
        if (numpy := sys.modules.get("numpy.random")) is not None:
            self._undo.append(functools.partial(numpy.set_state, numpy.get_state()))
        sys.setprofile(self._on_event)

    def __exit__(self, *error: Any) -> None:
        sys.setprofile(None)
        for undo in reversed(self._undo):
            undo()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "call":
            return
        if fake_calls.calls_a_real_module(frame):
            raise CannotUndo("it calls a module from outside the layer")
        name, code = frame.f_globals.get("__name__", ""), frame.f_code
        if name.partition(".")[0] in _TRUSTED or name.startswith(__name__.rpartition(".")[0]):
            return
        if code.co_name == "<module>" or _sets_a_nonlocal(code):
            raise CannotUndo("it imports a module or sets a nonlocal variable")
        self._snapshot_names(sys.modules.get(name), frame.f_globals, code.co_names, _DEPTH)
        for value in frame.f_locals.values():
            self._snapshot(value, code.co_names, _DEPTH)

    def _snapshot(self, value: Any, names: Collection[str], depth: int) -> None:
        """Takes a container's items, and an object's attributes of the names that the code uses."""
        if not depth or isinstance(value, Tensor):
            return
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _TRUSTED:
            return
        if isinstance(value, (list, dict, set, deque)) and self._is_new(value, None):
            self._undo.append(functools.partial(_refill, value, _items_of(value)))
        if isinstance(value, (list, dict, tuple)) and len(value) <= _MOST_FOLLOWED:
            for item in list(value.values() if isinstance(value, dict) else value):
                self._snapshot(item, names, depth - 1)
        if hasattr(type(value), "cache_info") and self._is_new(value, None):
            self._undo.append(functools.partial(_clear_if_grown, value, value.cache_info().misses))
        if hasattr(type(value), "__dictoffset__") and type(value).__dictoffset__:
            self._snapshot_names(value, vars(value), names, depth - 1)
            self._snapshot_names(type(value), vars(type(value)), names, depth - 1)

    def _snapshot_names(self, owner: Any, table: Any, names: Collection[str], depth: int) -> None:
        for name in names:
            if self._is_new(table if isinstance(table, dict) else owner, name):
                value = table.get(name, _ABSENT)
                self._undo.append(functools.partial(_restore, owner, table, name, value))
                self._snapshot(value, names, depth)

    def _is_new(self, value: object, name: str | None) -> bool:
        is_new = (id(value), name) not in self._seen
        self._seen[id(value), name] = value
        return is_new


@functools.cache
def _sets_a_nonlocal(code: CodeType) -> bool:
    stores = (each for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
    return any(store.argval in code.co_freevars for store in stores)


def _items_of(container: Any) -> list[Any]:
    return list(dict.items(container) if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    def identities(some: list[Any]) -> list[Any]:
        return [tuple(map(id, item)) if isinstance(container, dict) else id(item) for item in some]

    if identities(_items_of(container)) != identities(items):
        container.clear()
        if isinstance(container, (dict, set)):
            container.update(dict(items) if isinstance(container, dict) else items)
        else:
            container.extend(items)


def _restore(owner: Any, table: Any, name: str, value: Any) -> None:
    if table.get(name, _ABSENT) is value:
        return
    if isinstance(table, dict):
        table.pop(name) if value is _ABSENT else table.update({name: value})
    else:  # a class's table cannot be written
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def _clear_if_grown(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()

"""Notes the Python objects that an autograd Function's code names, and can put them back."""

import contextlib
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..._torch import fake_calls

CONTAINERS = list, dict, set, deque
ABSENT = object()
_METHODS = "forward", "setup_context", "backward"
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_MOST_REACHED = 2000  # objects
_Slot = tuple[Callable[[], list[Any]], Callable[[list[Any]], None]]  # it reads, and writes


class PythonState:
    """Holds the attributes, globals and containers that a Function names, as they are now.

    It follows the Function's methods and their module's other functions, and only finds what those
    name. An operator has none, since torch requires that it keep no state.
    """

    def __init__(self, function: Any) -> None:
        self._slots = list(_slots_of(function)) if isinstance(function, type) else []
        self._values = self._read()

    def _read(self) -> list[list[Any]]:
        return [read() for read, _ in self._slots]

    def _write(self, values: list[list[Any]]) -> None:
        for (_, write), value in zip(self._slots, values):
            write(value)

    @property
    def has_changed(self) -> bool:
        return not all(map(_are_same, self._read(), self._values))

    def restore(self) -> None:
        self._write(self._values)

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Puts the objects back for the length of a block."""
        present = self._read()
        try:
            self.restore()
            yield
        finally:
            self._write(present)


def _slots_of(function: type) -> Iterator[_Slot]:
    helpers = _functions_of(function)
    names = tuple(dict.fromkeys(name for each in helpers for name in each.__code__.co_names))
    pending: list[Any] = [function, *{sys.modules.get(each.__module__) for each in helpers}]
    pending += [cell for each in helpers for cell in each.__closure__ or ()]
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_REACHED:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, (tuple, *CONTAINERS)):
            pending += value.values() if isinstance(value, dict) else value
        if isinstance(value, CONTAINERS):
            yield functools.partial(items_of, value), functools.partial(refill, value)
        elif isinstance(value, types.CellType):
            with contextlib.suppress(ValueError):  # it is empty
                pending.append(value.cell_contents)
                yield _cell_slot(value)
        elif isinstance(value, types.SimpleNamespace) or not _is_a_librarys(value):
            for table in fake_calls.attribute_tables(value):
                pending += [table[name] for name in names if name in table]
                yield _table_slot(value, table, names)
            pending.append(type(value))


def _cell_slot(cell: types.CellType) -> _Slot:
    return lambda: [cell.cell_contents], lambda old: setattr(cell, "cell_contents", old[0])


def _table_slot(owner: Any, table: Any, names: tuple[str, ...]) -> _Slot:
    def write(values: list[Any]) -> None:
        for name, value in zip(names, values):
            restore(owner, table, name, value)

    return lambda: [table.get(name, ABSENT) for name in names], write


def _is_a_librarys(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        name = value.__name__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    is_a_module = hasattr(value, "named_modules") and not isinstance(value, type)
    return isinstance(value, Tensor) or (name.partition(".")[0] in _LIBRARIES and not is_a_module)


def _functions_of(function: type) -> list[types.FunctionType]:
    """Returns its methods, and the functions that those close over or name in their own module."""
    found: list[Any] = []
    pending = [getattr(function, name) for name in _METHODS]
    while pending:
        each = inspect.unwrap(pending.pop())
        if each in found or not inspect.isfunction(each) or each.__module__.startswith("torch."):
            continue
        found.append(each)
        names, scope = each.__code__.co_names, each.__globals__
        named = [scope.get(name, getattr(function, name, None)) for name in names]
        pending += [one for one in named if inspect.isfunction(one) and one.__globals__ is scope]
        for cell in each.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                pending += filter(inspect.isfunction, [cell.cell_contents])
    return found


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))


def items_of(container: Any) -> list[Any]:
    """Returns its items, or for a dict each key and then its value."""
    if isinstance(container, dict):
        return [each for pair in dict.items(container) for each in pair]
    return list(container)


def refill(container: Any, items: list[Any]) -> None:
    """Gives a container the ``items`` that ``items_of`` found, unless it still has them."""
    if not _are_same(items_of(container), items):
        container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(items[::2], items[1::2])))
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)


def restore(owner: Any, table: Any, name: str, value: Any) -> None:
    """Gives an attribute its earlier ``value``, which may be ``ABSENT``."""
    if table.get(name, ABSENT) is value:
        return
    if isinstance(table, dict):
        table.pop(name) if value is ABSENT else table.update({name: value})
    else:  # a class's table cannot be written
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)

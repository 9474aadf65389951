"""Finds the places that hold the memory of an optimizer's state, so that it can be swapped.

A tensor subclass that wraps others, such as a quantised moment or a DTensor, stays where it is, and
the tensors inside it move.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..platform.views import inner_tensors

Slot = tuple[Any, Any]  # something that can be indexed, and a key in it


class Attributes:
    """An object's attributes, by index."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


def slots_inside(value: Any) -> Iterator[Slot]:
    """Yields those of a wrapper, at any depth. Anything else has none."""
    is_subclass = isinstance(value, Tensor) and hasattr(type(value), "__tensor_flatten__")
    for name in (inner_tensors(value) or ()) if is_subclass else ():
        yield from slots_at(Attributes(value), name)


def slots_at(holder: Any, key: Any) -> list[Slot]:
    return list(slots_inside(holder[key])) or [(holder, key)]


def slots_in(state: Any) -> list[Slot]:
    """Returns those of one parameter's state."""
    keys = list(state) if isinstance(state, dict) else ()
    return [slot for key in keys for slot in slots_at(state, key)]

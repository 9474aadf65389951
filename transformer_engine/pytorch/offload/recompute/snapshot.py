"""A module's state at one call: to see that the call left it alone, and to put it back later."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ... import torch_internals
from ..platform.views import is_emptied

Container = dict[Any, Any] | list[Any] | set[Any]
_DEPTH = 2  # how far to look into a module's attributes, such as its config


class Snapshot:
    """Shallow copies of the containers that make up the module, and its tensors' versions."""

    def __init__(self, module: nn.Module) -> None:
        self._containers: dict[int, tuple[Container, Container]] = {}
        self._tensors: list[tuple[Tensor, int, bool]] = []
        for inner in module.modules():
            self._note(vars(inner), _DEPTH)

    def _note(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((value, torch_internals.version(value), value.requires_grad))
        elif isinstance(value, dict | list | set):
            if depth >= 0 and id(value) not in self._containers:
                self._containers[id(value)] = value, _copy(value)
                for item in value.values() if isinstance(value, dict) else value:
                    self._note(item, depth - 1)
        elif isinstance(value, tuple):
            for item in value:
                self._note(item, depth - 1)
        elif not isinstance(value, nn.Module | type | ModuleType):
            self._note_attributes(value, depth)

    def _note_attributes(self, value: Any, depth: int) -> None:
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._note(attributes, depth)

    def is_unchanged(self) -> bool:
        return not self._changed_containers() and self._has_its_values()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Adapters, dropout rates, modes and frozen flags may all change before backward."""
        if not self._has_its_values():
            raise RuntimeError("one of its tensors was freed, or modified by an inplace operation")
        changed = [(live, then, _copy(live)) for live, then in self._changed_containers()]
        flags = [(t, then) for t, _, then in self._tensors if t.requires_grad != then]
        past = [(live, then) for live, then, _ in changed], flags
        present = [(live, now) for live, _, now in changed], [(t, not then) for t, then in flags]
        try:
            _put(*past)
            yield
            _put(*present)
        except BaseException:  # not `finally`, since the interrupt may have come in the line above
            _put(*present)
            raise

    def _changed_containers(self) -> list[tuple[Container, Container]]:
        pairs = self._containers.values()
        return [(live, then) for live, then in pairs if not _hold_the_same(live, then)]

    def _has_its_values(self) -> bool:
        return all(
            torch_internals.version(tensor) == version and not is_emptied(tensor)
            for tensor, version, _ in self._tensors
        )


def are_identical(left: Any, right: Any) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right))


def _hold_the_same(live: Any, then: Any) -> bool:
    if isinstance(live, set):
        return live == then
    if isinstance(live, dict):
        return are_identical(live.keys(), then.keys()) and are_identical(
            live.values(), then.values()
        )
    return are_identical(live, then)


def _copy(container: Container) -> Container:
    if isinstance(container, dict):
        return dict(container.items())
    return list(container) if isinstance(container, list) else set(container)


def _put(contents: list[tuple[Any, Container]], flags: list[tuple[Tensor, bool]]) -> None:
    for container, items in contents:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(items)
    for tensor, requires_grad in flags:
        tensor.requires_grad_(requires_grad)

"""Tells whether running a plain module a second time could have a side effect."""

import enum
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals
from ..views import has_plain_storage

_IMMUTABLE = type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, slice
_HOUSEKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "training"}


def is_plain_argument(value: Any) -> bool:
    """Any other object, such as a key-value cache, might be changed by the call."""
    return has_plain_storage(value) if isinstance(value, Tensor) else isinstance(value, _IMMUTABLE)


def may_be_repeated(module: nn.Module, own_hook_type: type) -> bool:
    for inner in module.modules():
        if any(
            not isinstance(hook, own_hook_type) for hook in torch_internals.forward_hooks(inner)
        ):
            return False
        # Batch norm updates its buffers without counting a version.
        if inner.training and torch_internals.has_stored_buffers(inner):
            return False
        if any(isinstance(value, torch.Generator) for value in vars(inner).values()):
            return False
    return all(map(has_plain_storage, module.parameters()))  # a DTensor's operators communicate


class Snapshot:
    """A module's attributes, and the process-wide state that a replay does not put back."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._values = list(_attributes(module))
        self._counts = self._current_counts(self._values)

    def is_unchanged(self) -> bool:
        values = list(_attributes(self._module))
        return are_identical(values, self._values) and self._current_counts(values) == self._counts

    @staticmethod
    def _current_counts(values: list[Any]) -> tuple[Any, ...]:
        versions = [torch_internals.version(value) for value in values if isinstance(value, Tensor)]
        # A replay that communicated would deadlock ranks whose plans differ.
        return versions, torch_internals.collective_count(), random.getstate()


def are_identical(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right))


def _attributes(module: nn.Module) -> Iterator[Any]:
    for inner in module.modules():
        for name, value in vars(inner).items():
            if name not in _HOUSEKEEPING:
                yield from _with_contents(value)


def _with_contents(value: Any, depth: int = 2) -> Iterator[Any]:
    yield value
    if isinstance(value, dict):
        contents = value.values()
    elif isinstance(value, list | set):
        contents = value  # type: ignore[assignment]
    elif hasattr(value, "__dict__") and not isinstance(value, Tensor | type | nn.Module):
        contents = vars(value).values()
    else:
        return
    for item in contents if depth else ():
        yield from _with_contents(item, depth - 1)

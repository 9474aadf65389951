"""Stops code that is being tried before it does something that cannot be undone."""

import weakref
from typing import Any

import torch

from ..._torch import autocasting, dispatch, private
from ..._torch.compiler import never_compiled
from ..platform.views import has_plain_storage, is_wrapper_type, tensors_in
from .call import CannotRepeat


class OperatorGuard(dispatch.OperatorMode):
    """Raises, as a dispatch mode, in place of a collective, even one inside a custom operator.

    If it has the tensors that the code is ``given``, it also refuses to write any but those and new
    ones, and to read on the host, where one token's value could choose the path for all of them.
    """

    def __init__(self, given: Any = None) -> None:
        self._is_strict = given is not None
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet(_storages_in(given))

    def allow(self, given: Any) -> None:
        self._own.update(_storages_in(given))

    def holds_only(self, given: Any) -> bool:
        """Returns whether all that the code made, but for single numbers, has been freed."""
        return all(each.nbytes() <= 8 for each in set(self._own) - set(_storages_in(given)))

    def __enter__(self) -> Any:
        private.push_mode(self)
        return self

    def __exit__(self, *error: Any) -> Any:
        dispatch.remove_mode(self)

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, dispatch.schema_of(overload)
        if schema is None or schema.communicates:
            raise CannotRepeat("it communicates, or runs a graph of its own")
        if any(map(is_wrapper_type, types)):
            return NotImplemented  # the subclass runs, and we see what it does with plain tensors
        if self._is_strict:
            written = _storages_in(dispatch.written_arguments(overload, args, kwargs))
            if not self._own.issuperset(written):
                raise CannotRepeat("it writes a tensor that it was not given")
            if not dispatch.VALUE_TAGS.isdisjoint(overload.tags):
                raise CannotRepeat("it reads values on the host")
        tensors = tensors_in((args, kwargs))
        if schema.namespace == "aten" or not tensors:
            result = overload(*args, **kwargs)
        else:
            with OperatorGuard():
                result = autocasting.call_as_the_caller(
                    dispatch.run_kernel, overload, tensors[0].device.type, args, kwargs
                )
        self._own |= set(_storages_in(result)) - set(_storages_in(tensors))
        return result


def _storages_in(structure: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tensors_in(structure) if has_plain_storage(each)]

"""Sees and suspends ``torch.func``'s transforms, and dispatch modes along with them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import checks, private
from .compiler import never_compiled

_Function = TypeVar("_Function", bound=Callable[..., Any])


def unobserved(function: _Function) -> _Function:
    """Runs it outside any dispatch mode and any transform such as ``vmap``, and never compiled.

    A selective checkpoint would count its operators among the model's.
    """

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if not (private.dispatch_mode_count() or is_transformed()):
            return function(*args)
        with private.no_dispatch_modes(), outside_transforms():
            return function(*args)

    return never_compiled(run)  # type: ignore[return-value]


@functools.cache
def _batched_gradients() -> Any:
    return private.key_named("VmapMode")


def is_transformed() -> bool:
    """Tells whether a ``torch.func`` transform, or a backward with ``is_grads_batched``, runs."""
    return private.has_transforms() or private.is_key_included(_batched_gradients())


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspends them. They forbid random numbers, and may wrap new tensors."""
    key = _batched_gradients()
    was_batched = private.is_key_included(key)
    private.include_key(key, False)
    try:
        with private.clear_transforms():
            yield
    finally:
        private.include_key(key, was_batched)


def has_dual_tensors() -> bool:
    """Tells whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def runs_functions_plainly() -> bool:
    """Tells whether an autograd Function needs no more than its forward and its backward."""
    return not (is_transformed() or has_dual_tensors() or private.is_jit_tracing())


@checks.behaviour("a transform can be seen and suspended", checks.OFFLOADING)
def _check_transforms() -> bool:
    seen = []

    def look(x: Tensor) -> Tensor:
        seen.extend([is_transformed(), private.has_storage(x), unobserved(is_transformed)()])
        return x

    torch.vmap(look)(checks.tiny())
    runs_functions_plainly()  # for its names alone: the level of dual tensors is not this thread's
    return seen == [True, False, False] and not is_transformed()

"""The 16-bit copy of a trained weight, which autocast caches until its block ends.

Together these are half the size of the model. Clearing the cache would change the bits of a weight
that is used twice, whose gradients add up at its one copy. So the copy keeps its place in the cache
and in the graph. Only its memory is freed, and it is cast again before the weight's next use.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch import autograd_state, data_assignments, private, tensor_state
from ..platform.views import View, placeholder_for


class CachedCast:
    """One weight's copy in that cache, if it has one."""

    def __init__(self) -> None:
        self._copy: Callable[[], Tensor | None] = lambda: None
        self._is_freed = False

    def find(self, parameter: Tensor) -> None:
        """The cache cannot be read, but a product with no rows saves the copy, and so shows it."""
        kind = parameter.device.type
        is_cached = torch.is_autocast_enabled(kind) and torch.is_autocast_cache_enabled()
        is_cast = parameter.dtype == torch.float32 and parameter.requires_grad
        if not (is_cached and is_cast and parameter.dim() > 1 and private.hooks_are_allowed()):
            return
        saved: list[Tensor] = []
        shape = *parameter.shape[:-2], 0, parameter.size(-2)
        dtype = torch.get_autocast_dtype(kind)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: parameter):
            torch.empty(shape, dtype=dtype, device=parameter.device, requires_grad=True) @ parameter
        for base in map(tensor_state.view_base, saved):
            if autograd_state.parameter_cast_into(base) is parameter:
                self._copy = weakref.ref(base)
        saved.clear()

    def free(self) -> None:
        """Frees its memory, unless a graph holds it too, which would read the placeholder."""
        if (copy := self._copy()) is not None and tensor_state.references_to(copy) == 1:
            self._is_freed = True
            data_assignments.assign_unheard(copy, placeholder_for(View.of(copy), copy.device))

    def refill(self, parameter: Tensor) -> None:
        if self._is_freed and (copy := self._copy()) is not None:
            with torch.inference_mode(False):
                data_assignments.assign_unheard(copy, parameter.detach().to(copy.dtype))
        self._is_freed = False

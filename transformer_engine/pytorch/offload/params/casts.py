"""The 16-bit copies of trained weights that autocast caches until its block ends.

Together they are half the size of the model. Clearing the cache would change the bits of a weight
that is used twice, whose gradients add up at its one copy. So each copy keeps its place in the
cache and in the graph, and only its memory is taken away, and filled again before its next use.
"""

import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._torch import autograd_state, private, tensor_state
from ..platform.views import View, placeholder_for


class Casts:
    """Owns the list of cached copies. Whoever hollows one must refill it before it is read."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()  # by their Parameters
        self._hollow = WeakIdKeyDictionary()

    def look_for(self, parameter: Tensor) -> None:
        """The cache cannot be read. A product with no rows saves the copy, and so shows it."""
        kind = parameter.device.type
        is_cached = torch.is_autocast_enabled(kind) and torch.is_autocast_cache_enabled()
        is_cast = (
            parameter.dtype == torch.float32 and parameter.requires_grad and parameter.dim() > 1
        )
        if not (is_cached and is_cast and private.hooks_are_allowed()):
            return
        saved: list[Tensor] = []
        shape = *parameter.shape[:-2], 0, parameter.size(-2)
        dtype = torch.get_autocast_dtype(kind)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: parameter):
            torch.empty(shape, dtype=dtype, device=parameter.device, requires_grad=True) @ parameter
        for base in map(tensor_state.view_base, saved):
            if autograd_state.parameter_cast_into(base) is parameter:
                self._copies[parameter] = weakref.ref(base)
        saved.clear()

    def can_hollow(self, parameter: Tensor) -> bool:
        """Only the cache may hold the copy. A graph that did would read the placeholder."""
        copy = self._copy_of(parameter)
        return copy is not None and tensor_state.references_to(copy) == 1

    def hollow(self, parameter: Tensor) -> None:
        if self._copies and self.can_hollow(parameter):
            copy = self._copy_of(parameter)
            assert copy is not None
            self._hollow[copy] = True
            copy.data = placeholder_for(View.of(copy), copy.device)

    def refill(self, parameter: Tensor) -> None:
        copy = self._copy_of(parameter) if self._hollow else None
        if copy is not None and copy in self._hollow:
            with torch.inference_mode(False):
                copy.data = parameter.detach().to(copy.dtype)
            del self._hollow[copy]

    def _copy_of(self, parameter: Tensor) -> Tensor | None:
        ref = self._copies.get(parameter)
        return None if ref is None else ref()

"""Knows which storages belong to parameters, which autograd often saves as ordinary tensors."""

import weakref
from collections.abc import Iterator

import torch
from torch import nn

from ..platform.views import has_plain_storage, inner_tensors
from ..platform.weak import ByStorage
from ..tensors.ledger import Kind
from .offloaded_param import param_of
from .offloader import ParamOffloader
from .persistent import handle_in
from .prefetcher import LayerPrefetcher
from .saved_weights import WeightIndex


class KnownWeights:
    """Owns one engine's table of the weights that have no handle.

    The engine shows it each module that it learns of, and the recorder asks it about what is saved.
    """

    def __init__(self, index: WeightIndex | None, offloader: ParamOffloader | None) -> None:
        self._offloader = offloader
        self.index = index  # None unless offload_weights
        self._fixed: ByStorage[bool] = ByStorage()
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    @property
    def prefetcher(self) -> LayerPrefetcher | None:
        """Returns the model's, if any of its layers has something to prefetch."""
        offloader = self._offloader
        return offloader.prefetcher if offloader is not None and offloader.is_active else None

    def has_seen(self, module: nn.Module) -> bool:
        return id(module) in self._seen

    def learn(self, module: nn.Module) -> None:
        """Records its parameters, so that ``weight.detach()`` is known for what it is.

        So is the tensor inside a wrapper such as a DTensor, which is all that compiled code saves.
        """
        if self.has_seen(module):
            return
        parameters = list(module.parameters())
        for parameter in [p for p in parameters if param_of(p) is None]:
            if self.index is None and has_plain_storage(parameter):
                self._fixed.put(parameter.untyped_storage(), True)
            for inner in filter(has_plain_storage, (inner_tensors(parameter) or {}).values()):
                self._fixed.put(inner.untyped_storage(), True)
        if not any(map(nn.parameter.is_lazy, parameters)):
            self._seen[id(module)] = module
            owners = [
                part for part in module.modules() if any(True for _ in part.parameters(False))
            ]
            self._owners.update((id(part), part) for part in owners)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yields those that the modules it has learned of have now."""
        for module in list(self._owners.values()):
            yield from module.parameters(False)

    def is_out_of_reach(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether it is inside a wrapper that no pass has claimed, and so has to stay."""
        return bool(self._fixed.find(storage)) and handle_in(storage) is None

    def has(self, storage: torch.UntypedStorage) -> bool:
        return bool(self._fixed and self._fixed.find(storage)) or handle_in(storage) is not None


def is_offloaded_weight(storage: torch.UntypedStorage) -> bool:
    """Returns whether the step's plan, and not one pass's, decides where this storage is."""
    handle = handle_in(storage)
    return handle is not None and not handle.is_released and handle.kind is not Kind.WEIGHT


def has_passing_cast(parameter: torch.Tensor) -> bool:
    """Returns whether autocast's copy of it has memory only in its layer's turn."""
    param = param_of(parameter)
    return param is not None and param.handle.kind is not Kind.WEIGHT

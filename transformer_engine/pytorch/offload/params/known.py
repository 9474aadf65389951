"""Which storages belong to parameters. Autograd often saves a weight as an ordinary tensor."""

import weakref

import torch
from torch import nn

from ..platform.by_storage import ByStorage
from ..platform.views import has_plain_storage, inner_tensors
from . import offloaded_param
from .movable import WeightIndex
from .offloader import ParamOffloader
from .prefetcher import LayerPrefetcher


class KnownWeights:
    """All that one engine knows about weights, beyond a single pass.

    It owns the table of weights that stay. The engine shows it each module that it learns of, and
    the recorder asks it about the tensors that are saved.
    """

    def __init__(self, movable: WeightIndex | None) -> None:
        self.movable = movable  # None unless offload_weights
        self.offloader: ParamOffloader | None = (
            None  # None unless something may live off the device
        )
        self._fixed: ByStorage[bool] = ByStorage()
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    @property
    def prefetcher(self) -> LayerPrefetcher | None:
        """None unless some layer needs one."""
        return (
            self.offloader.prefetcher
            if self.offloader is not None and self.offloader.has_turns
            else None
        )

    def has_seen(self, module: nn.Module) -> bool:
        return id(module) in self._seen

    def learn(self, module: nn.Module) -> None:
        """Notes its parameters, so that ``weight.detach()`` is known for what it is.

        So is the tensor inside a wrapper such as a DTensor, which is all that compiled code saves.
        """
        if self.has_seen(module):
            return
        parameters = list(module.parameters())
        for parameter in [each for each in parameters if offloaded_param.handle_of(each) is None]:
            if self.movable is None and has_plain_storage(parameter):
                self._fixed.put(parameter.untyped_storage(), True)
            for inner in filter(has_plain_storage, (inner_tensors(parameter) or {}).values()):
                self._fixed.put(inner.untyped_storage(), True)
        if not any(map(nn.parameter.is_lazy, parameters)):
            self._seen[id(module)] = module

    def streamed_in(self, storage: torch.UntypedStorage) -> offloaded_param.OffloadedParam | None:
        return None if self.offloader is None else offloaded_param.handle_in(storage)

    def has_passing_casts(self, parameter: torch.Tensor) -> bool:
        """Whether autocast's copy of it has memory only in its layer's turn, like an activation."""
        return self.offloader is not None and id(parameter) in self.offloader.prefetcher.trained_ids

    def is_hidden(self, storage: torch.UntypedStorage) -> bool:
        """Whether it is inside a wrapper that has no guard, and so must not leave."""
        return bool(self._fixed.find(storage) and self.movable and not self.movable.find(storage))

    def has(self, storage: torch.UntypedStorage) -> bool:
        return bool(
            (self._fixed and self._fixed.find(storage))
            or (self.offloader and offloaded_param.handle_in(storage))
            or (self.movable and self.movable.find(storage))
        )

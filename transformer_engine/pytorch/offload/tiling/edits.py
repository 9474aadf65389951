"""What the program has done, with no version counted, to tensors that autograd would have saved.

See Note [Writes around tiles].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch import tensor_state
from ..._torch.transforms import unobserved
from ..platform.reach import OwnAlias, is_reachable
from ..platform.views import View, witness_of
from ..platform.weak import WeakList
from ..tensors.checksums import Expected, checksum_under, too_late
from . import writes
from .host import Host

TILES = too_late("a tiled part of the model")
_unsettled: WeakList["Edits"] = WeakList()  # those that hold memory which they may not need


class Edits:
    """Follows one source, or one materialized value, from forward to backward."""

    before: Tensor | None = None  # a source's values as they were recorded
    new_data: Tensor | None = None  # what has been assigned to its .data
    was_exposed = False
    _now: OwnAlias | None = None

    def __init__(self, tensor: Tensor, expected: Expected, host: Host) -> None:
        self.owner = id(tensor)  # the tensor that autograd would have saved
        self._view, self._expected, self._host = View.of(tensor), expected, host
        self._witness, self._first_version = witness_of(tensor), tensor_state.version(tensor)
        writes.listen(tensor.untyped_storage(), self)

    @property
    def has_new_version(self) -> bool:
        """Returns whether a write was counted. Then plain autograd needs none of it, or raises."""
        return tensor_state.version(self._witness) != self._first_version

    def before_exposure(self, exposure: writes.Exposure) -> None:
        self.was_exposed = True
        if exposure.new_data is not None and id(exposure.tensor) == self.owner:
            self.new_data = exposure.new_data.data

    def differs(self, tensor: Tensor) -> bool:
        """Compares ``tensor`` with the forward's. Unless it was exposed, a GPU tells later."""
        device = self._host.device
        if self.was_exposed or not device.is_accelerator:
            return self._expected.differs_from(tensor, device)
        self._host.checks.compare(TILES, self._expected, checksum_under(tensor))
        return False

    def _hold(self, storage: torch.UntypedStorage) -> None:
        self._now = OwnAlias(self._view.on(storage))
        _unsettled.add(self)

    def settle(self) -> None:
        """Lets go of what backward will not need."""
        raise NotImplementedError


class SourceEdits(Edits):
    """Follows a source that a node has saved, with its old values if it may have been written."""

    def take_copy(self, copy: Tensor, exposed: torch.UntypedStorage | None) -> None:
        self.before, self.was_exposed = copy, exposed is not None
        if exposed is not None:
            self._hold(exposed)

    def before_exposure(self, exposure: writes.Exposure) -> None:
        super().before_exposure(exposure)
        if self.before is None:
            self.take_copy(exposure.copy(self._view, self._host.device), exposure.storage)

    def settle(self) -> None:
        assert self._now is not None
        is_same = self.new_data is None and not self.has_new_version
        if is_same and self._now.storage.nbytes() and not self.differs(self._now.tensor):
            self.before, self.was_exposed = None, False
        self._now = None
        _unsettled.remove(self)

    def for_backward(self, saved: Tensor, is_saved: Callable[[], bool]) -> tuple[Tensor, bool]:
        """Returns what tiles must read, and whether autograd would have had other values."""
        if self.before is None:
            self._host.checks.compare(TILES, self._expected, checksum_under(saved))
            return saved, False
        may_matter = not self.has_new_version and is_saved()
        is_edited = may_matter and (self.new_data is not None or self.differs(saved))
        return stand_in(saved, self.before), is_edited


class ValueEdits(Edits):
    """Follows a materialized value, and keeps it only for as long as the program can reach it."""

    def __init__(self, tensor: Tensor, host: Host) -> None:
        super().__init__(tensor, Expected(checksum_under(tensor), host.device.stream()), host)
        self._hold(tensor.untyped_storage())

    def settle(self) -> None:
        assert self._now is not None
        if is_reachable(self._now):
            self.was_exposed = True  # to code that no scope watches
        else:
            _unsettled.remove(self)
            if self.edited() is None:
                self._now = None

    def edited(self) -> Tensor | None:
        """Returns its memory as it is now, if backward has to see a change."""
        now = self._now
        if now is None or self.has_new_version or not now.storage.nbytes():
            return None
        self._host.device.join(self._host.device.stream())
        return now.tensor if self.new_data is not None or self.differs(now.tensor) else None


@unobserved
def settle_all() -> None:
    for edits in _unsettled.alive():
        edits.settle()


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].data

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def stand_in(tensor: Tensor, values: Tensor) -> Tensor:
    """Returns ``values`` with a version counter of their own, in the graph where ``tensor`` is."""
    if not tensor.requires_grad:
        return values.data
    with torch.inference_mode(False), torch.enable_grad():
        return _StandIn.apply(tensor, [values])

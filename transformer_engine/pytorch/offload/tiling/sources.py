"""The real tensors that a lazy one comes from, which keep their values whatever is written."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch import dispatch, resizing, tensor_state
from ..platform.device import Stream
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, is_emptied, witness_of
from ..tensors.checksums import Expected, checksum_under
from . import writes
from .edits import TILES, SourceEdits, stand_in
from .host import Host

_CHANGED = (
    "This tensor was made lazy to stay within memory_budget, and can no longer be computed: a "
    "weight or an input that it comes from has been written since, neither by the model's forward "
    "nor by an update that followed a backward. Keep tensor.detach().clone() in its place."
)


class Source:
    """A real tensor, which the lazy tensors that need it keep alive and the graph does not.

    It is copied when it is exposed, or at once if it is small. See Note [Writes around tiles].
    """

    _copy: Tensor | None = None
    _offloaded_copy: Callable[[], Tensor] | None = None
    _has_let_go = False
    _new_data: Tensor | None = None
    _was_exposed = False

    def __init__(self, tensor: Tensor, by_rows: bool, host: Host, is_watched: bool) -> None:
        """A source ``is_watched`` if each operator that writes to it will be heard of."""
        self.tensor, self._host = tensor, host
        self._alias, self._view = dispatch.alias_of(tensor), View.of(tensor)
        self._first_version, self.nbytes = tensor_state.version(tensor), self._alias.nbytes
        # It keeps the tensor's present place in the graph, and no memory.
        self._place = stand_in(tensor, self._alias.new_empty(()).expand(tensor.shape))
        device = host.device
        if tensor.device == device.where:  # it may be another stream's, and is read later
            device.record_use(tensor, device.stream())
        self._expected = Expected(checksum_under(tensor), device.stream())
        is_vector = not by_rows and math.prod(tensor.shape[:-1]) == 1
        is_slight = is_vector or self._view.extent < SMALLEST_MOVED
        self._is_a_weight = not (by_rows or is_slight)
        if is_slight or not is_watched:
            self._copy = writes.Exposure(tensor).copy(self._view, device)
        self._read = host.keep_on_device(self._alias)
        writes.listen(tensor.untyped_storage(), self)
        if self._is_a_weight and torch.distributed.is_available():
            resizing.watch(tensor.untyped_storage(), self)

    @property
    def is_as_recorded(self) -> bool:
        """Returns whether a later call on its tensor may share it."""
        return self._copy is None and self._offloaded_copy is None and not self._has_changed

    @property
    def awaits_an_update(self) -> bool:
        """Returns whether it is a trained weight itself, and no copy or cast of one."""
        base = tensor_state.view_base(self.tensor)
        return self.is_as_recorded and base.is_leaf and base.requires_grad

    @property
    def _has_changed(self) -> bool:
        return tensor_state.version(self._alias) != self._first_version or is_emptied(self._alias)

    def before_exposure(self, exposure: writes.Exposure) -> None:
        if self.is_as_recorded:
            self._copy = exposure.copy(self._view, self._host.device)
        if exposure.new_data is not None and exposure.tensor is self.tensor:
            self._new_data = exposure.new_data.data
        self._was_exposed = True

    def before_resizing(self) -> None:
        """Takes a copy, since FSDP empties a module's weights as soon as it has returned."""
        if self.is_as_recorded:
            self._copy = writes.Exposure(self._alias).copy(self._view, self._host.device)

    def offload_a_copy(self) -> None:
        """Keeps its values off the device, for a lazy tensor that may never be read."""
        copy, self._was_exposed = self._host.offload_a_copy(self._alias), True
        if copy is None:
            self.before_resizing()
        else:
            self._offloaded_copy = functools.partial(copy.tensor, self._view)

    def let_go_of_a_weight(self) -> None:
        """Stops keeping an offloaded weight on the device, since backward needs its room."""
        read, self._read = self._read, None
        if read is None or self._has_changed:
            return
        if self.awaits_an_update:
            self.offload_a_copy()
        elif self.is_as_recorded:
            self._offloaded_copy = functools.partial(_checked, read, self._expected, self._host)
        self._has_let_go = True
        self.tensor = self._alias = witness_of(self._alias)

    def lend_to(self, stream: Stream) -> None:
        """Lets the tiles of another scope read it, on their stream."""
        for tensor in (self._alias, self._copy):
            if tensor is not None and tensor.device == self._host.device.where:
                self._host.device.record_use(tensor, stream)

    def values(self, host: Host, is_in_forward: bool) -> Tensor:
        """Returns a tensor with the values that were recorded, for ``host``'s tiles, or raises."""
        if self._offloaded_copy is not None:
            self._copy, self._offloaded_copy = self._offloaded_copy(), None
        if self._copy is not None:
            return self._copy
        device = self._host.device
        if self._has_changed or (
            not is_in_forward and self._expected.differs_from(self._alias, device)
        ):
            raise RuntimeError(_CHANGED)
        if is_in_forward:
            host.checks.compare(TILES, self._expected, checksum_under(self._alias))
        return self.tensor if self.tensor.is_set_to(self._alias) else self._alias

    def for_saving(self, host: Host) -> tuple[Tensor, SourceEdits | None]:
        """Returns what a node should save for backward, and what follows that until then."""
        if self._has_changed or self._has_let_go or self._offloaded_copy is not None:
            return stand_in(self._place, _savable(self.values(host, False))), None
        edits = SourceEdits(self._alias, self._expected, host)
        edits.owner, edits.new_data = id(self.tensor), self._new_data
        if self._copy is not None:
            edits.take_copy(
                self._copy, self._alias.untyped_storage() if self._was_exposed else None
            )
        if self._is_a_weight and self._new_data is None and not self._alias.is_inference():
            return self.tensor, edits
        # A later write that counts a version is no error, unless autograd would have saved this.
        saved = stand_in(self._place, _savable(self._alias))
        if not saved.is_inference():
            tensor_state.set_version(saved, self._first_version)
        return saved, edits


def _checked(read: Callable[[], Tensor], expected: Expected, host: Host) -> Tensor:
    if expected.differs_from(values := read(), host.device):
        raise RuntimeError(_CHANGED)
    return values.clone()


def _savable(tensor: Tensor) -> Tensor:
    """Returns an alias that autograd takes, though a teacher has run in inference mode."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return View.of(tensor).on(tensor.untyped_storage())

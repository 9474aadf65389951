"""Holds the state of one forward pass and its backwards, and carries out orders on it."""

from dataclasses import dataclass, field
from typing import Any

from ..params.saved_weights import PassWeights
from ..plan.records import Action
from ..platform.weak import ByStorage
from ..policy.base import EVICT, PREFETCH, Orders, PassPolicy
from ..tensors.log import LayerState, PassLog, Records
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity, Trace
from .tickets import Tickets


@dataclass(eq=False)
class Pass:
    """Ties together a pass's log, its policy, its weights and its tables of storages.

    Its saved tensors keep it alive, and nothing else does, so a dropped graph or an exception
    cleans up by reference counting. Recorders write the tables, and the engine the last two fields.
    """

    resources: DeviceResources
    log: PassLog
    policy: PassPolicy
    weights: PassWeights | None = None  # None unless they may be offloaded
    is_derived: bool = False  # it is what another pass's backward saved
    records: Records = field(default_factory=Records)
    tickets: Tickets = field(default_factory=Tickets)
    marked_to_stay: ByStorage[bool] = field(default_factory=ByStorage)
    has_had_backward: bool = False  # other than one that its own forward called
    backward: Any = None  # the latest Backward

    @property
    def is_in_flight(self) -> bool:
        """Returns whether it, or a pass derived from it, still waits for its first backward."""
        return not (self.has_had_backward and all(log.is_audited for log in self.log.derived))


def audit(log: PassLog, is_final: bool) -> None:
    """Records where each storage is. Between forward and backward, the most are offloaded."""
    if log.is_audited:
        return
    for saved in [saved for layer in log.layers for saved in layer.storages]:
        if (handle := saved.handle()) is not None:
            saved.stayed_because = saved.stayed_because or handle.stays_because
            saved.is_held = handle.is_postponed and not handle.resident_bytes
            if handle.storage is None:
                saved.is_freed, saved.is_spilled = handle.is_freed, handle.is_spilled
                saved.action = Action.RECOMPUTE if handle.replay else Action.OFFLOAD
    log.is_audited = is_final


def carry_out(orders: Orders, timed: Trace | None = None) -> None:
    """Carries out ``orders``. In a ``timed`` trace, offloads count as setup, not as the layer."""
    for move, saved in orders:
        handle = saved.handle()
        if handle is None:
            continue
        if move is EVICT:
            handle.evict()
        elif move is PREFETCH:
            handle.prefetch()
        elif handle.stored is not None or handle.storage is None:
            continue
        elif timed is None:
            handle.offload()
        else:
            with timed.during(Activity.SETUP):  # growing the pool blocks the host
                handle.offload()


def move_postponed(resources: DeviceResources) -> None:
    """Offloads and evicts what was to leave earlier, if the program has since let go of it."""
    for charge, evicts in list(resources.postponed.items()):
        handle = charge()
        if handle is None or not handle.is_reachable:
            resources.postponed.pop(charge, None)
            if handle is not None:
                handle.evict() if evicts else handle.offload()


def tidy(resources: DeviceResources, layer: LayerState) -> None:
    """Returns freed memory to the system, which the CPU's allocator does only when told."""
    if resources.trace.has_transfers and not resources.device.is_accelerator:
        with resources.trace.during(Activity.SETUP):
            resources.device.tidy(layer.nbytes)

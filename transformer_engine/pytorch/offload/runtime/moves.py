"""Carries out a policy's orders, each of which is one call of a handle."""

from ..policy.base import EVICT, PREFETCH, Orders
from ..tensors.log import LayerState
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity, Trace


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


def tidy(resources: DeviceResources, layer: LayerState) -> None:
    """Returns freed memory to the system, which the CPU's allocator does only when told."""
    if resources.trace.has_transfers and not resources.device.is_accelerator:
        with resources.trace.during(Activity.SETUP):
            resources.device.tidy(layer.nbytes)

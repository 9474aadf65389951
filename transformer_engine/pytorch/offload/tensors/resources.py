"""What all the handles of one device share."""

import functools

from torch import Tensor

from ..platform.device import Device, Stream, Transfer
from ..platform.notices import Notices
from ..platform.settings import Settings
from ..stores.protocol import StoredBytes
from ..stores.tiers import Stores
from .ledger import Ledger
from .trace import Trace


class DeviceResources:
    """One device with its ledger, its stores and its link to them.

    The engine makes it, and points ``trace`` at the trace of whichever pass is running. Every copy
    of a saved tensor starts in one of the two methods here, so that trace sees them all.
    """

    def __init__(self, device: Device, settings: Settings, notices: Notices) -> None:
        self.device = device
        self.settings = settings
        self.notices = notices
        self.ledger = Ledger()
        self.trace = Trace(device, self.ledger)

    @functools.cached_property
    def stores(self) -> Stores:
        return Stores(self.device, self.settings, self.notices)

    def offload(self, source: Tensor, stream: Stream) -> StoredBytes:
        """Starts copying to a store a vector of bytes that ``stream`` fills. May raise OSError."""
        stored = self.stores.put(source, stream)
        self.trace.add_transfer(stored.offloaded, source.nbytes, outbound=True)
        return stored

    def prefetch(self, stored: StoredBytes, target: Tensor, stream: Stream) -> Transfer:
        """Starts filling a vector of bytes that was just allocated on ``stream``."""
        transfer = stored.prefetch(target, stream)
        self.trace.add_transfer(transfer, target.nbytes, outbound=False)
        return transfer

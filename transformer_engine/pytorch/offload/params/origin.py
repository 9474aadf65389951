"""A weight's place in the checkpoint that it was loaded from, which spares the disk a copy."""

import torch

from ..._torch.transforms import unobserved
from ..platform.device import Device, Stream
from ..platform.views import bytes_of
from ..stores.checkpoints import InCheckpoint
from ..tensors.checksums import Expected, checksum


class Origin:
    """Owns the checksum of the values there, since not every write to a weight can be seen."""

    def __init__(self, stored: InCheckpoint, nbytes: int, device: Device) -> None:
        self.stored = stored
        self._nbytes, self._device = nbytes, device
        self._expected: Expected | None = None

    def record_read(self, storage: torch.UntypedStorage, stream: Stream) -> None:
        """Takes the storage, which ``stream`` has filled, before anything else can have used it."""
        if self._expected is None:
            with self._device.on(stream):
                self._expected = Expected(unobserved(checksum)(storage), stream)
            self._device.record_filled(stream)

    @unobserved
    def has_the_values_of(self, storage: torch.UntypedStorage, stream: Stream) -> bool:
        """Tells whether neither the weight nor the file has changed. This waits for the device."""
        if self._expected is None or storage.nbytes() != self._nbytes:
            return False
        self._device.join(stream)
        with self._device.on(stream):
            differs = self._expected.differs_from(bytes_of(storage), self._device)
        return not differs and self.stored.file.is_unchanged()

"""Hears of running out of memory, tells the policy, and puts a note on the error."""

import weakref

import torch

from ..platform.notices import JobTooLargeError
from ..policy.base import Policy
from ..report import out_of_memory
from ..tensors.resources import DeviceResources


class Failures:
    """Owns the figure for what was on the device when the latest pass began."""

    def __init__(self, resources: DeviceResources, policy: Policy) -> None:
        self._resources = resources
        self._policy = policy
        self._static: int | None = None
        self._noted: weakref.WeakSet[BaseException] = weakref.WeakSet()

    def begin_pass(self) -> None:
        if self._resources.device.is_accelerator:
            self._static = self._resources.device.usage().used - self._resources.ledger.resident

    def record(
        self, error: BaseException | None, where: str, is_in_a_layer: bool, trains: bool
    ) -> None:
        """Notes an error once, since the first hook to hear of it knows best where it arose."""
        if not isinstance(error, torch.OutOfMemoryError) or error in self._noted:
            return
        if isinstance(error, JobTooLargeError):  # nothing has run, and it explains itself
            return
        self._noted.add(error)
        device = self._resources.device
        scene = out_of_memory.Scene(
            where,
            device.usage(),
            device.capacity(),
            self._resources.ledger.resident,
            self._static if trains else None,
            is_in_a_layer,
            self._policy.has_memory_budget,
        )
        out_of_memory.add_note(error, scene, self._policy.record_out_of_memory() if trains else "")

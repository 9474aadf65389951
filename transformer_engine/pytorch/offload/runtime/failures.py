"""Tells the policy when memory runs out, and notes on the error what held it and what to try."""

import weakref

import torch

from ....common.sizes import format_bytes
from ..params.offloader import ParamOffloader
from ..platform.notices import JobTooLargeError, add_note
from ..policy.base import Policy
from ..policy.fitting import Fitting
from ..tensors.resources import DeviceResources
from .remedies import Shortage, remedies, remedies_on_moving

_HEADING = "transformer_engine: memory ran out "


class Failures:
    """Notes errors for one engine, and remembers the static memory of its latest pass."""

    def __init__(
        self,
        resources: DeviceResources,
        policy: Policy,
        offloader: ParamOffloader | None,
        fitting: Fitting | None,
    ) -> None:
        self._resources, self._policy = resources, policy
        self._offloader, self._fitting = offloader, fitting
        self._static: int | None = None
        self._noted: weakref.WeakSet[BaseException] = weakref.WeakSet()

    def begin_pass(self) -> None:
        if self._resources.device.is_accelerator:
            self._static = self._resources.device.usage().used - self._resources.ledger.resident

    def record(
        self, error: BaseException | None, where: str, is_in_the_loss: bool, trains: bool
    ) -> None:
        """Notes an error once, since the first hook to hear of it knows best where it arose."""
        if not isinstance(error, torch.OutOfMemoryError) or error in self._noted:
            return
        if isinstance(error, JobTooLargeError):  # nothing has run, and it explains itself
            return
        self._noted.add(error)
        device, resident = self._resources.device, self._resources.ledger.resident
        usage, capacity = device.usage(), device.capacity()
        remedy = self._policy.record_out_of_memory() if trains else ""
        static = self._static if trains else None
        if any(_HEADING in text for text in (str(error), *getattr(error, "__notes__", ()))):
            return  # another model's engine has added one

        other = max(0, usage.used - resident)
        before = min(other, static or 0)
        rest = "working memory, gradients, and what was saved outside the layers, such as logits"
        parts = [(resident, "saved by the layers for backward")]
        if static is None:
            parts.append((other, f"weights, optimizer state, {rest}"))
        else:
            parts.append((before, "there before the pass: weights, optimizer state and the like"))
            parts.append((other - before, f"allocated since: {rest}"))
        if usage.stranded:
            parts.append((usage.stranded, "free, but in pieces"))
        left = "left for the temporaries of the code that failed, which was too little"
        parts.append((max(0, capacity - usage.used - usage.stranded), left))

        shortage = Shortage(
            capacity,
            device.total_bytes() - capacity if device.is_accelerator else 0,
            usage.stranded,
            before,
            trains,
            is_in_the_loss,
            remedy if static is not None else "",
        )
        tries = remedies(shortage, self._policy, self._offloader, self._fitting)
        lines = [
            f"{_HEADING}{where}. Of the {format_bytes(capacity)} that this process may use:",
            *(f"  {format_bytes(nbytes):>10}  {what}" for nbytes, what in parts),
            "To try:",
            *(f"  - {advice}" for advice in tries),
        ]
        add_note(error, "\n".join(lines))

    def record_on_moving(self, error: BaseException) -> None:
        """Notes an error that ``enable_offload`` raised, once it has put the model back."""
        assert self._offloader is not None
        tries = remedies_on_moving(self._resources.device, self._policy, self._offloader.model)
        add_note(error, f"{_HEADING}while the model was moved to the device. {' '.join(tries)}")

"""Tells the policy when memory runs out, and notes on the error what held it and what to try."""

import weakref

import torch

from ....common.sizes import format_bytes
from ..platform.notices import JobTooLargeError, add_note
from ..policy.base import Policy
from ..tensors.resources import DeviceResources

_HEADING = "transformer_engine: memory ran out "
_FRAGMENTED = 0.05  # the share of the device in unusable pieces from which the note gives advice


class Failures:
    """Notes errors for one engine, and remembers the static memory of its latest pass."""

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
        usage, capacity = self._resources.device.usage(), self._resources.device.capacity()
        resident = self._resources.ledger.resident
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

        tries = [remedy] if remedy and static is not None else []
        if usage.stranded > _FRAGMENTED * capacity:
            tries.append("Start the program with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
        if 2 * before > capacity:
            tries.append("Train fewer parameters, or use an optimizer with less state.")
        if not self._policy.has_memory_budget:
            tries.append(
                "Use enable_offload(model, memory_budget='auto'), which also offloads weights, "
                "gradients and optimizer state, and computes the loss and the MLPs in tiles."
            )
        elif static is not None and not is_in_a_layer:
            tries.append(
                "If the traceback shows a use of all the logits at once, use a slice of them, or "
                "reduce them along their last dimension first."
            )
        tries.append("Use fewer tokens in a batch, and accumulate gradients.")
        lines = [
            f"{_HEADING}{where}. Of the {format_bytes(capacity)} that this process may use:",
            *(f"  {format_bytes(nbytes):>10}  {what}" for nbytes, what in parts),
            "To try:",
            *(f"  - {advice}" for advice in tries),
        ]
        add_note(error, "\n".join(lines))


def add_note_on_moving(error: BaseException, has_memory_budget: bool) -> None:
    """Adds a note to an error that ``enable_offload`` raised while it moved the model."""
    advice = (
        "What lies outside the layers, such as the embedding and the head, has to fit there. Load "
        "the model in a smaller dtype, or free the device of other tensors and processes."
        if has_memory_budget
        else "Give memory_budget='auto', which moves only the weights that fit."
    )
    add_note(error, f"{_HEADING}while the model was moved to the device. {advice}")

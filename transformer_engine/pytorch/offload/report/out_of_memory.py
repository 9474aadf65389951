"""Adds a note to an out-of-memory error, which says what held the memory and what to try."""

from typing import NamedTuple

from ....common.sizes import format_bytes
from ..platform import notices
from ..platform.device import Usage

_HEADING = "transformer_engine: memory ran out "
_FRAGMENTED = 0.05  # the share of the device in unusable pieces from which the note gives advice


class Scene(NamedTuple):
    """Describes the device at the moment of the error."""

    where: str
    usage: Usage
    capacity: int
    resident: int  # the layers' saved tensors
    static: int | None  # static memory when the pass began, or None outside a training pass
    is_in_a_layer: bool
    has_memory_budget: bool


def add_note(error: BaseException, scene: Scene, remedy: str) -> None:
    """Adds the note. ``remedy`` is the policy's advice on holding fewer saved tensors, or ""."""
    if any(_HEADING in text for text in (str(error), *getattr(error, "__notes__", ()))):
        return  # another model's engine has added one
    size = format_bytes
    other = max(0, scene.usage.used - scene.resident)
    static = min(other, scene.static or 0)
    rest = "working memory, gradients, and what was saved outside the layers, such as logits"
    parts = [(scene.resident, "saved by the layers for backward")]
    if scene.static is None:
        parts.append((other, f"weights, optimizer state, {rest}"))
    else:
        parts.append((static, "there before the pass: weights, optimizer state and the like"))
        parts.append((other - static, f"allocated since: {rest}"))
    if scene.usage.stranded:
        parts.append((scene.usage.stranded, "free, but in pieces"))
    left = max(0, scene.capacity - scene.usage.used - scene.usage.stranded)
    parts.append((left, "left for the temporaries of the code that failed, which was too little"))

    tries = [remedy] if remedy and scene.static is not None else []
    if scene.usage.stranded > _FRAGMENTED * scene.capacity:
        tries.append("Start the program with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
    if 2 * static > scene.capacity:
        tries.append("Train fewer parameters, or use an optimizer with less state.")
    if not scene.has_memory_budget:
        tries.append(
            "Use enable_offload(model, memory_budget='auto'), which also streams weights, "
            "gradients and optimizer state, and computes the loss and the MLPs in tiles."
        )
    elif scene.static is not None and not scene.is_in_a_layer:
        tries.append(
            "If the traceback shows a use of all the logits at once, use a slice of them, or "
            "reduce them along their last dimension first."
        )
    tries.append("Use fewer tokens in a batch, and accumulate gradients.")
    lines = [
        f"{_HEADING}{scene.where}. Of the {size(scene.capacity)} that this process may use:",
        *(f"  {size(nbytes):>10}  {what}" for nbytes, what in parts),
        "To try:",
        *(f"  - {advice}" for advice in tries),
    ]
    notices.add_note(error, "\n".join(lines))


def add_note_on_moving(error: BaseException, has_memory_budget: bool) -> None:
    """Adds a note to an error that ``enable_offload`` raised while it moved the model."""
    advice = (
        "What lies outside the layers, such as the embedding and the head, has to fit there. Load "
        "the model in a smaller dtype, or free the device of other tensors and processes."
        if has_memory_budget
        else "Give memory_budget='auto', which moves only the weights that fit."
    )
    notices.add_note(error, f"{_HEADING}while the model was moved to the device. {advice}")

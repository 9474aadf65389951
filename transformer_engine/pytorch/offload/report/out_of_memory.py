"""The note on an out-of-memory error: what held the device, and what to try."""

from typing import NamedTuple

from ....common.sizes import format_bytes
from ..platform import notices
from ..platform.device import Usage

_HEADING = "transformer_engine: memory ran out "
_WORTH_NAMING = 0.05  # of the device


class Scene(NamedTuple):
    """The device at the moment of the error."""

    where: str
    usage: Usage
    capacity: int
    resident: int  # the layers' saved tensors
    static: int | None  # what else was there when the pass began, if one had
    is_in_a_layer: bool
    has_memory_budget: bool


def add_note(error: BaseException, scene: Scene, remedy: str) -> None:
    """``remedy`` is the policy's way to hold fewer saved tensors, if it has one."""
    if any(_HEADING in text for text in (str(error), *getattr(error, "__notes__", ()))):
        return  # from the engine of another model
    notices.add_note(error, _note(scene, remedy))


def add_note_on_moving(error: BaseException, has_memory_budget: bool) -> None:
    """For an error in ``enable_offload`` itself."""
    advice = (
        "What lies outside the layers, such as the embedding and the head, has to fit there. Load "
        "the model in a smaller dtype, or free the device of other tensors and processes."
        if has_memory_budget
        else "Give memory_budget='auto', which moves only the weights that fit."
    )
    notices.add_note(error, f"{_HEADING}while the model was moved to the device. {advice}")


def _note(scene: Scene, remedy: str) -> str:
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

    def is_large(nbytes: int) -> bool:
        return nbytes > _WORTH_NAMING * scene.capacity

    tries = [remedy] if remedy and scene.static is not None else []
    if is_large(scene.usage.stranded):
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
    return "\n".join(
        [
            f"{_HEADING}{scene.where}. Of the {size(scene.capacity)} that this process may use:",
            *(f"  {size(nbytes):>10}  {what}" for nbytes, what in parts),
            "To try:",
            *(f"  - {each}" for each in tries),
        ]
    )

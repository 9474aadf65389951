"""Words the note on running out of memory while a model is moved. ``failures`` notes a step's."""

from ..platform import notices

HEADING = "transformer_engine: memory ran out "


def add_note_on_moving(error: BaseException, has_memory_budget: bool) -> None:
    """Adds a note to an error that ``enable_offload`` raised while it moved the model."""
    advice = (
        "What lies outside the layers, such as the embedding and the head, has to fit there. Load "
        "the model in a smaller dtype, or free the device of other tensors and processes."
        if has_memory_budget
        else "Give memory_budget='auto', which moves only the weights that fit."
    )
    notices.add_note(error, f"{HEADING}while the model was moved to the device. {advice}")

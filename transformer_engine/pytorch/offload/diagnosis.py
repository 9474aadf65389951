"""Says why, when offloading is on and frees nothing."""

from .notices import Notices
from .passes import Pass
from .records import Action
from .schedule import Manual, Schedule
from .sizes import SMALLEST_MOVED, format_bytes

NOTHING_FREED = "nothing freed"


def warn_if_nothing_freed(current: Pass, schedule: Schedule, notices: Notices) -> None:
    if isinstance(schedule, Manual) or notices.was_given(NOTHING_FREED):
        return
    entries = [entry for layer in current.layers for entry in layer.entries]
    if any(entry.is_freed for entry in entries):
        return
    notes = sorted({entry.note for entry in entries if entry.note})
    if "the disk failed" in notes:  # that has had its own warning
        return
    if any(entry.action is not Action.KEEP for entry in entries):
        reason = "other code still holds the tensors that were offloaded"
    elif not entries:
        reason = f"no saved tensor reaches {format_bytes(SMALLEST_MOVED)}, and smaller ones stay"
    else:
        reason = schedule.why_nothing_moved(current) or (
            f"each tensor has to stay ({'; '.join(notes)})"
            if notes
            else "the layers that are offloaded save nothing large. Raise num_layers"
        )
    notices.warn(NOTHING_FREED, f"Offloading is on but frees nothing: {reason}.")

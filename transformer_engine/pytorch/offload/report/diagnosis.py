"""Explains why offloading freed nothing although it was on."""

from collections.abc import Callable

from ....common.sizes import format_bytes
from ..plan.records import Action
from ..platform.notices import Notices, Topic
from ..platform.settings import SMALLEST_MOVED
from ..tensors.handle import Stay
from ..tensors.log import PassLog


def warn_if_nothing_freed(
    log: PassLog, policys_reason: Callable[[], str | None], notices: Notices
) -> None:
    """Warns once, with a reason, if the pass freed no memory. ``log`` must have been audited."""
    if notices.was_given(Topic.NOTHING_FREED):
        return
    storages = log.storages()
    if any(saved.is_freed for saved in storages):
        return
    stays = {saved.stayed_because for saved in storages if saved.stayed_because}
    if Stay.DISK_FAILED in stays or log.other_holders:  # each has had its own warning
        return
    if any(saved.action is not Action.KEEP for saved in storages):
        reason = "other code still holds the tensors that were offloaded"
    elif not storages:
        reason = f"no saved tensor reaches {format_bytes(SMALLEST_MOVED)}, and smaller ones stay"
    else:
        reason = policys_reason() or (
            f"each tensor has to stay ({'; '.join(sorted(stay.value for stay in stays))})"
            if stays
            else "the layers that are offloaded save nothing large. Raise num_layers"
        )
    notices.warn(Topic.NOTHING_FREED, f"Offloading is on but frees nothing: {reason}.")

"""Sends a small tensor to the device without making the host wait."""

from torch import Tensor


def upload(tensor: Tensor, like: Tensor) -> Tensor:
    """Returns ``tensor`` on the device of ``like``.

    From pageable memory, a copy that is only queued is safe.
    """
    is_safe = tensor.is_cpu and like.is_cuda and not tensor.is_pinned()
    return tensor.to(like.device, non_blocking=is_safe)

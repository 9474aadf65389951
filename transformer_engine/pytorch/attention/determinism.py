"""Obeys ``NVTE_ALLOW_NONDETERMINISTIC_ALGO=0``, which asks for gradients with repeatable bits.

Torch's fused kernels go by its global deterministic mode at the time of their backward. So such a
call avoids SDPA's own backward, and the mode is on only while one of ours runs a kernel.
"""

import contextlib
import os
from collections.abc import Iterator

import torch


def is_asked_for() -> bool:
    return os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1").strip() == "0"


def is_torchs_mode_on() -> bool:
    """Returns whether torch's kernels are deterministic already, and do not merely warn."""
    is_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not is_lenient


@contextlib.contextmanager
def mode(is_wanted: bool) -> Iterator[None]:
    """Turns torch's deterministic mode on inside the context, if it is wanted."""
    if not is_wanted:
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        torch.use_deterministic_algorithms(True)
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_lenient)

"""Keeps the FP8 state of one module, and where and in which order modules were built."""

import itertools
import sys
import threading
import zlib
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch

from .scaling import ScaleHistory

# For each GEMM. Forward: input, weight, output. Backward: gradient of the output, of the input.
SLOTS = {"fwd": 3, "bwd": 2}
Fp8Meta = dict[str, Any]  # empty, or "recipe", "scaling_fwd" and "scaling_bwd"

_numbers = itertools.count()


_living: "WeakValueDictionary[int, ModuleScales]" = WeakValueDictionary()


class _Builder(threading.local):
    def __init__(self) -> None:
        self.number = next(_numbers)  # the system gives a dead thread's identity to a new one


_builder = _Builder()


class ModuleScales:
    """Holds a module's delayed scales, which exist from their first use.

    It also stands for the module.
    """

    name: str | None = None

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.meta: Fp8Meta = {}
        self.shapes: list[tuple[int, int]] = []  # of each GEMM's weight
        self.trained_in_fp8 = False  # in its latest call that a backward could follow
        self._enrol()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enrol()

    def _enrol(self) -> None:
        self.number = next(_numbers)
        self.thread, self.site = _builder.number, _call_site()
        _living[self.number] = self

    def history(self, direction: str) -> ScaleHistory:
        if "scaling_fwd" not in self.meta:
            for each, slots in SLOTS.items():
                self.meta[f"scaling_{each}"] = ScaleHistory.fresh(slots * len(self.shapes))
        return self.meta[f"scaling_{direction}"]

    def adapted(self, direction: str, device: torch.device, length: int) -> ScaleHistory:
        history = self.history(direction)
        history.adapt(device, length)
        return history


def _call_site() -> int:
    """Returns a hash of the call stack that does not depend on where a host keeps its files."""
    frame: Any = sys._getframe()
    lines = []
    while frame is not None:
        lines.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        frame = frame.f_back
    return zlib.crc32(" ".join(lines).encode())


def built_beside(ran: Iterable[ModuleScales]) -> list[ModuleScales]:
    """Returns the living modules with a GEMM that this thread built, or the builders of these.

    The oldest is first.
    """
    threads = {_builder.number, *(scales.thread for scales in ran)}
    living = (reference() for reference in _living.valuerefs())
    return [each for each in living if each and each.shapes and each.thread in threads]

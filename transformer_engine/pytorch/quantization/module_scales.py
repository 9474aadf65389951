"""Keeps the FP8 state of one module, and the order in which modules were built."""

import itertools
import threading
from typing import Any
from weakref import WeakValueDictionary

import torch

from .scaling import ScaleHistory

# For each GEMM. Forward: input, weight, output. Backward: gradient of the output, of the input.
SLOTS = {"fwd": 3, "bwd": 2}
Fp8Meta = dict[str, Any]  # empty, or "recipe", "scaling_fwd" and "scaling_bwd"

_numbers = itertools.count()


class _BuiltModules(threading.local):
    def __init__(self) -> None:
        self.built: WeakValueDictionary[int, ModuleScales] = WeakValueDictionary()


_thread = _BuiltModules()


class ModuleScales:
    """Holds a module's delayed scales, which exist from their first use.

    It also stands for the module.
    """

    def __init__(self) -> None:
        self.meta: Fp8Meta = {}
        self.shapes: list[tuple[int, int]] = []  # of each GEMM's weight
        self.trained_in_fp8 = False  # in its latest call that a backward could follow
        self._enrol()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enrol()

    def _enrol(self) -> None:
        self.number = next(_numbers)
        _thread.built[self.number] = self

    def history(self, direction: str) -> ScaleHistory:
        if "scaling_fwd" not in self.meta:
            for each, slots in SLOTS.items():
                self.meta[f"scaling_{each}"] = ScaleHistory.fresh(slots * len(self.shapes))
        return self.meta[f"scaling_{direction}"]

    def adapted(self, direction: str, device: torch.device, length: int) -> ScaleHistory:
        history = self.history(direction)
        history.adapt(device, length)
        return history


def built_on_this_thread() -> list[ModuleScales]:
    """Returns the scales of the living modules that have a GEMM, oldest first."""
    return [scales for scales in _thread.built.values() if scales.shapes]

"""Lends the room that training needs to a model's offloaded weights, for as long as it generates.

Generation streams every offloaded weight for each token, and saves nothing. It is known by its
passes: they are one model's, come in a row, and build no graph. The placement stays as it is, and
the weights keep their host buffers, so neither the loan nor its end copies or pins anything extra.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from ..._torch.optimizer_calls import OptimizerWatcher
from ..params.offloader import ParamOffloader
from ..plan.placement import keep
from ..plan.step import room_to_lend
from ..plan.step_records import StepProfile
from ..platform.threads import LOCK, exclusive
from ..policy.memory import MemoryModel


class Lender(OptimizerWatcher):
    """Owns which model of a device is generating, and what its passes have in common.

    The loan is sized afresh for each pass, and so shrinks as the cache of keys and values grows.
    It is recalled when that cache dies, and before any other kind of pass or an optimizer's step.
    """

    def __init__(self, memory: MemoryModel) -> None:
        self.cache_bytes = 0  # that the passes have left on the device, if they share a cache
        self._memory = memory
        self._borrower: Callable[[], ParamOffloader | None] = lambda: None
        self._is_repeated = False  # the latest pass is not the first of its row
        self._least_other = 0  # the fewest bytes of other tensors that any of them found
        self._given: list[weakref.ref[Any]] = []  # to the latest pass's first layer
        self._carried: list[weakref.ref[Any]] = []  # those of them that the one before had too

    def before_forward(self, model: ParamOffloader) -> None:
        if model is not self._borrower() or torch.is_grad_enabled():
            self.recall()

    def before_step(self, optimizer: Optimizer) -> None:
        self.recall()

    def begin_pass(self, model: ParamOffloader | None, arguments: Any, other_bytes: int) -> None:
        """Takes a pass at its first layer, with its ``model`` if that may borrow."""
        if model is None or model is not self._borrower():
            self.recall()
        if model is None:
            return
        args, kwargs = arguments
        given = [*args, *kwargs.values()]
        carried = [each for each in given if any(ref() is each for ref in self._given)]
        self._is_repeated = self._borrower() is model
        self._borrower = weakref.ref(model)
        self._given, self._carried = _references(given), _references(carried, self._end_with)
        self._least_other = min(self._least_other, other_bytes) if carried else other_bytes
        self.cache_bytes = other_bytes - self._least_other

    @exclusive
    def lend(self, profile: StepProfile) -> None:
        """Keeps as many of the layers that the previous pass ran as this one leaves room for."""
        if (model := self._borrower()) is None:
            return
        prefetcher, layers = model.prefetcher, range(len(model.model.layers))
        ran, prefetcher.visited = prefetcher.visited, set()
        if self._is_repeated and model.is_active:
            here = sum(prefetcher.offloaded_bytes(index, only_resident=True) for index in layers)
            sizes = [prefetcher.offloaded_bytes(index) * (index in ran) for index in layers]
            prefetcher.keep(keep(sizes, room_to_lend(profile, self._memory.available() + here)))

    @exclusive
    def recall(self) -> None:
        if (model := self._borrower()) is not None:
            model.prefetcher.keep(None)
        self._borrower, self._given, self._carried, self.cache_bytes = lambda: None, [], [], 0

    def _end_with(self, _: object) -> None:
        """Frees the room for whatever follows generation, which may be no model of ours.

        The collector can call this in the midst of our own work. Then, as after a Ctrl-C in here,
        the next pass recalls the loan.
        """
        is_ours = LOCK._is_owned()  # type: ignore[attr-defined]
        if not (is_ours or sys.is_finalizing()) and LOCK.acquire(blocking=False):
            try:
                self.recall()
            finally:
                LOCK.release()


def _references(objects: list[Any], on_death: Any = None) -> list[weakref.ref[Any]]:
    references = []
    for each in objects:
        with contextlib.suppress(TypeError):  # None, a number or a tuple
            references.append(weakref.ref(each, on_death))
    return references

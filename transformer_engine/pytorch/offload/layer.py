"""The layer whose forward is running: what modules and the pack hook talk to."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import torch_internals
from .capture import MARKED, Capturer, Label, Weights
from .log import Entry
from .offers import Offers
from .passes import Pass
from .replay import Function
from .roles import Role
from .saved import Attached, Saved
from .schedule import Schedule
from .trace import Activity
from .views import has_plain_storage


class Layer:
    def __init__(self, current: Pass, schedule: Schedule, weights: Weights) -> None:
        self.current, self._schedule = current, schedule
        self._capturer = Capturer(current, weights, schedule)
        self._offers = Offers(self._capturer)
        self.log = self._capturer.log
        self.scope = ""  # the child module that is running, as a prefix for names
        self.collected: list[Tensor] | None = None  # what that child saves, if someone asks
        self._node = -1
        self._saves: dict[str, int] = {}
        self._offer_names: dict[str, int] = {}

    # What modules tell it

    def declare(self, name: str, tensor: Tensor, role: Role) -> None:
        """Says what a tensor is, and that it has been filled."""
        if has_plain_storage(tensor):
            storage = tensor.untyped_storage()
            earlier = self._capturer.labels.find(storage)
            if earlier is None or not earlier.is_declared:
                self._capturer.labels.put(storage, Label(name, role, is_declared=True))

    def declare_parameters(self, name: str, parameters: Sequence[Tensor]) -> None:
        """Names Parameter objects that backward holds, with their ``main_grad``."""
        for parameter in parameters:
            main_grad = getattr(parameter, "main_grad", None)
            if isinstance(main_grad, Tensor):
                self.log.parameters[f"{name}.main_grad"] = main_grad.nbytes
            self.claim_parameter(name, parameter)

    def claim_parameter(self, name: str, parameter: Tensor) -> None:
        if self.current.depot.settings.offload_weights:
            self._capturer.claim_parameter(parameter, name)

    def wants(self, name: str) -> bool:
        """Whether an offer of this name, if it came next, would be of any use."""
        return self._schedule.wants_offer(self.current, self._next_offer_name(name))

    def offer(
        self,
        name: str,
        function: Function,
        sources: Sequence[Tensor | None],
        results: Sequence[Tensor],
        fused_share: float | None = None,
        *,
        names_results: bool = True,
        is_trusted: bool = True,
    ) -> None:
        """Says that ``function(*sources)`` gives ``results`` again, bit for bit."""
        unique = self._next_offer_name(name)
        self.skip_offer(name, results if names_results else ())
        if self._schedule.wants_offer(self.current, unique):
            offer = self._offers.add(unique, function, sources, results, fused_share)
            if offer is not None and not is_trusted:
                offer.computation.take_sample()
            if offer is not None and self._schedule.wants_trial(self.current, unique):
                self._offers.try_out(offer)

    def skip_offer(self, name: str, results: Sequence[Tensor]) -> None:
        """Gives out the names that an offer would have, so that they do not depend on the plan."""
        self._offer_names[name] = self._offer_names.get(name, 0) + 1
        for result in filter(has_plain_storage, results):
            storage = result.untyped_storage()
            if self._capturer.labels.find(storage) is None:
                self._capturer.labels.put(
                    storage, Label(name, Role.RECOMPUTABLE, is_declared=False)
                )
                entry = self.current.entries.find(storage)
                if entry is not None and entry.saved_first == self.current.position:
                    entry.title = self._capturer.unique(name)

    def _next_offer_name(self, name: str) -> str:
        return f"{name}#{self._offer_names[name] + 1}" if name in self._offer_names else name

    def mark_to_stay(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.current.marked_to_stay.put(storage, True)
        if known := self.current.handle_of(storage):
            known[1].stays_because = MARKED

    def mark_ready(self, tensor: Tensor) -> None:
        """Lets a tensor leave as soon as it is saved, or now if it has been."""
        storage = tensor.untyped_storage()
        label = self._capturer.labels.find(storage)
        if label is not None or not self._capturer.is_activation(tensor):
            return
        self._capturer.labels.put(storage, Label(self.scope + "marked", Role.MAY_OFFLOAD, True))
        if known := self.current.handle_of(storage):
            known[0].ready_with_node = True
            self._send_ready()

    # What the engine tells it

    def pack(self, tensor: Tensor) -> Saved:
        node = torch_internals.node_count()
        if node != self._node:
            self._node = node
            self._begin_node()
        if self.collected is not None:
            self.collected.append(tensor)
        count = self._saves[self.scope] = self._saves.get(self.scope, 0) + 1
        saved = self._capturer.capture(tensor, f"{self.scope}saved_{count}")
        if type(saved) is Attached:
            if self._offers.has_any and (offer := self._offers.note_use(tensor.untyped_storage())):
                saved.backward_can_replay = offer.fused_share is not None
            if (unsent := self._capturer.unsent) and unsent[-1].ready_with_node:
                self._send_ready()
        return saved

    def close(self) -> None:
        self.log.last_position = self.current.position
        self.current.log.trace.tick(Activity.ELSEWHERE)
        if self._offers.has_any:
            self._schedule.choose_replays(self.current, self._offers)
        del self._offers  # it holds aliases of weights, which would look like foreign owners
        for entry in self.log.entries if self.current.weights else ():
            if entry.role is Role.WEIGHT:  # any part of the layer's backward may read it
                entry.first, entry.last = self.log.first_position, self.log.last_position
        for entry in self._schedule.to_send(self.current, self.log.entries, early=False):
            self._send(entry)
        self._schedule.end_layer(self.current)

    def _begin_node(self) -> None:
        """An operator may save a tensor before filling it, so it is ready only by the next one."""
        current, capturer = self.current, self._capturer
        current.position += 1
        capturer.stream = current.depot.device.stream()
        if current.is_timed:
            current.log.trace.tick(Activity.FORWARD, self.log.index, current.position)
        if capturer.unsent:
            self._send_ready()

    def _send_ready(self) -> None:
        unsent, position = self._capturer.unsent, self.current.position
        ready = [entry for entry in unsent if entry.ready_with_node or entry.saved_first < position]
        unsent[:] = [entry for entry in unsent if entry not in ready]
        for entry in self._schedule.to_send(self.current, ready, early=True):
            handle = entry.handle()
            if handle is not None and handle.is_whole:  # a range may yet be widened
                self._send(entry)

    def _send(self, entry: Entry) -> None:
        handle = entry.handle()
        if handle is not None and handle.parcel is None and handle.storage is not None:
            with self._untimed():
                handle.send()

    def _untimed(self) -> contextlib.AbstractContextManager[Any]:
        """Growing the pool blocks the host, which must not count as the layer's time."""
        trace = self.current.log.trace
        return trace.during(Activity.SETUP) if self.current.is_timed else contextlib.nullcontext()

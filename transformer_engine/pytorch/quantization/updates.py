"""Collects the delayed scales that a forward or a backward uses, and updates them at its end."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch

from .._torch import autograd_state, backward_calls
from ..common_types import ProcessGroup
from .casts import KnownScale
from .debts import Debt, DebtLedger
from .module_scales import ModuleScales
from .roster import Amaxes, reduced, roster_of
from .scaling import ScaleHistory, advance
from .update_rules import UpdateRule

# Each module that ran, with the groups that gather its FP8 inputs, and so need one scale.
_Ran = dict[ModuleScales, tuple[ProcessGroup, ...]]


class Updates:
    """Collects the updates due in one direction. Modules with equal rules share their kernels."""

    def __init__(self, direction: str) -> None:
        self._direction = direction
        self._batches: dict[Hashable, tuple[UpdateRule, _Ran]] = {}
        self.is_done = False

    def batch(self, rule: UpdateRule) -> _Ran:
        """Returns the dict in which to note a module that ran under this rule."""
        return self._batches.setdefault(rule.key(), (rule, {}))[1]

    def run(self) -> None:
        self.is_done = True
        batches, self._batches = self._batches, {}
        with torch.inference_mode(False), torch.no_grad():
            for rule, ran in sorted(batches.values(), key=lambda batch: batch[0].turn()):
                self._update(rule, ran)

    def _update(self, rule: UpdateRule, ran: _Ran) -> None:
        histories = {scales: scales.history(self._direction) for scales in ran}
        if rule.peers is None and not any(ran.values()):
            return self._advance(rule, histories, {})
        amaxes = {scales: history.amax_history[0] for scales, history in histories.items()}
        _agree(amaxes, ran, lambda _, group: group is not rule.peers)
        if rule.peers is not None:
            shared = self._largest(amaxes, rule.peers)
            _agree(amaxes, ran, lambda scales, group: group is rule.peers and scales not in shared)
            amaxes |= shared
        self._advance(rule, histories, amaxes)

    def _largest(self, amaxes: Amaxes, peers: ProcessGroup) -> Amaxes:
        return roster_of(peers).largest(amaxes, self._direction, peers)[self._direction]

    def _advance(
        self, rule: UpdateRule, histories: dict[ModuleScales, ScaleHistory], amaxes: Amaxes
    ) -> None:
        """Updates the modules that ran here, and the others that ``amaxes`` has a row for."""
        for scales, row in amaxes.items():
            if scales not in histories:
                length = rule.recipe.amax_history_len
                histories[scales] = self._of_absent(scales, row.device, length)
        batches = defaultdict(list)
        for scales, history in histories.items():
            batches[history.scale.device, len(history.amax_history)].append(scales)
        for (device, _), batch in batches.items():
            shared = torch.cat([amaxes[scales].to(device) for scales in batch]) if amaxes else None
            advance([histories[scales] for scales in batch], rule.recipe, rule.dtype, shared)

    def _of_absent(self, scales: ModuleScales, device: torch.device, length: int) -> ScaleHistory:
        """Returns the history of a module that did not run here.

        It keeps every row, for another recipe.
        """
        history = scales.history(self._direction)
        device = history.scale.device if history.scale.device.type == device.type else device
        history.adapt(device, max(length, len(history.amax_history)))
        return history


def _agree(amaxes: Amaxes, ran: _Ran, is_due: Callable[[ModuleScales, ProcessGroup], bool]) -> None:
    """Takes the maxima over the groups that gather the modules' inputs."""
    for group in dict.fromkeys(group for groups in ran.values() for group in groups):
        if members := [each for each in ran if group in ran[each] and is_due(each, group)]:
            rows = [amaxes[scales] for scales in members]
            amaxes.update(zip(members, reduced(rows, group, rows[0].device)))


class ForwardUpdates(Updates):
    """Collects an outermost context's updates, and what it leaves to backward: see [Debts]."""

    def __init__(self) -> None:
        super().__init__("fwd")
        self.debt, self._caller = Debt(), _thread.caller

    def expect(self, forward: UpdateRule, backward: UpdateRule | None) -> None:
        """Commits this rank to a context's reductions, even if it runs no module under it."""
        self.batch(forward)
        if backward is not None and backward.peers is not None:
            if not self.debt.rules():
                _listener.start()
                self._caller.ledger.debts.append(self.debt)
            self.debt.add(backward)

    def run(self) -> None:
        self.debt.close()
        super().run()

    def abandon(self) -> None:
        """Ends a context that has raised. Only a backward that reaches its modules reduces."""
        if self.debt in (debts := self._caller.ledger.debts):
            debts.remove(self.debt)

    def of_this_backward(self) -> "_BackwardUpdates":
        """Returns the updates for the end of the running backward."""
        number = autograd_state.backward_id()
        updates = self._caller.updates or _by_backward.get(number)
        if updates is None:
            updates = _by_backward[number] = _BackwardUpdates()
            autograd_state.after_backward(updates.run)
        return updates

    def _largest(self, amaxes: Amaxes, peers: ProcessGroup) -> Amaxes:
        """Also serves the peers that are still in a backward which this rank has skipped."""
        ledger, roster = self._caller.ledger, roster_of(peers)
        debt = ledger.overdue(self.debt)
        owed = [rule for rule in debt.rules() if rule.peers is peers] if debt else []
        for rule in itertools.cycle(owed):
            found = roster.largest(amaxes, "fwd", peers, may_be_ahead=True)
            if "fwd" in found:
                return found["fwd"]
            assert debt is not None
            ledger.settle([debt])
            Updates("bwd")._advance(rule, {}, found["bwd"])
        return super()._largest(amaxes, peers)


class _BackwardUpdates(Updates):
    """Collects the updates of a backward, with the debts that it pays."""

    def __init__(self) -> None:
        super().__init__("bwd")
        self.paid: set[Debt] = set()

    def pay(self, debt: Debt) -> None:
        if debt not in self.paid:
            debt.is_paid = True
            self.paid.add(debt)
            for rule in debt.rules():
                self.batch(rule)


# For a backward that the listener does not hear of. That holds its entry through its callback,
# which it drops if it raises.
_by_backward: WeakValueDictionary[int | None, _BackwardUpdates] = WeakValueDictionary()


class _Caller:
    """Holds a thread's debts and its outermost call of backward, for autograd's threads to see."""

    def __init__(self) -> None:
        self.ledger = DebtLedger()
        self.roots = backward_calls.Roots()
        self.updates: _BackwardUpdates | None = None

    def begin(self, roots: backward_calls.Roots) -> None:
        self.roots, self.updates = roots, _BackwardUpdates()

    def end(self, has_failed: bool) -> None:
        roots, updates = self.roots, self.updates
        self.roots, self.updates = backward_calls.Roots(), None
        if updates is None or has_failed:
            return
        for debt in self.ledger.due_after(roots, has_reached_fp8=bool(updates.paid)):
            updates.pay(debt)
        self.ledger.settle(updates.paid)
        updates.run()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.caller = _Caller()


_thread = _ThisThread()


class _CallListener:
    """Hears of each call of backward, once a context has had peers. A call may reach no module."""

    is_in_backward = False

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            backward_calls.watch(self)

    def before_backward_call(self, roots: backward_calls.Roots) -> list[Any]:
        if _is_outermost():
            _thread.caller.begin(roots)
        return []

    def after_backward_call(self) -> None:
        if _is_outermost():
            _thread.caller.end(has_failed=False)

    def backward_call_failed(self, error: BaseException) -> None:
        if _is_outermost():
            _thread.caller.end(has_failed=True)


_listener = _CallListener()


def _is_outermost() -> bool:
    return autograd_state.backward_id() is None and not autograd_state.inside_autograd_function()


@dataclass(frozen=True)
class DelayedGradientCast:
    """Gives the gradient's cast as of now, and has the scale updated when backward ends."""

    scales: ModuleScales
    slot: int
    rule: UpdateRule
    forward: ForwardUpdates
    device: torch.device
    outer: _BackwardUpdates | None = None

    def __call__(self) -> KnownScale:
        outer = self.outer
        updates = outer if outer and not outer.is_done else self.forward.of_this_backward()
        updates.pay(self.forward.debt)
        updates.batch(self.rule)[self.scales] = ()
        history = self.scales.adapted("bwd", self.device, self.rule.recipe.amax_history_len)
        return history.cast(self.slot, self.rule.dtype, records_amax=True)

    def within_this_backward(self) -> "DelayedGradientCast":
        """Returns a copy whose scale is updated when the running backward ends.

        A reentrant checkpoint runs a backward of its own, whose end is not the step's.
        """
        return replace(self, outer=self.outer or self.forward.of_this_backward())

"""Collects the delayed scales that a forward or a backward uses, and updates them at its end."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ...common.recipe import DelayedScaling
from .._torch import autograd_state
from ..common_types import ProcessGroup
from .casts import FORWARD_DTYPE, KnownScale, gradient_dtype
from .module_scales import ModuleScales
from .roster import reduced, roster_of
from .scaling import ScaleHistory, advance


class UpdateRule(NamedTuple):
    recipe: DelayedScaling
    dtype: torch.dtype
    peers: ProcessGroup | None  # the ranks that share their amaxes, if there are several

    def key(self) -> Hashable:
        """Returns a key that is equal for rules that give equal scales.

        Identity would not do, since clients make recipes anew.
        """
        recipe = self.recipe
        if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None:
            return id(recipe), self.peers
        algorithm = recipe.margin, recipe.amax_history_len, recipe.amax_compute_algo
        return algorithm, self.dtype, self.peers

    def turn(self) -> tuple[float, int, bool, int, str]:
        """Returns a key that orders the reductions alike on all ranks, as far as rules differ."""
        recipe, ranks = self.recipe, 1 if self.peers is None else self.peers.size()
        is_max = recipe.amax_compute_algo == "max"
        return recipe.margin, recipe.amax_history_len, is_max, ranks, str(self.dtype)


def rules_of(recipe: DelayedScaling, group: ProcessGroup | None) -> tuple[UpdateRule, UpdateRule]:
    """Returns the update rules for forward and for backward. A group of None is the world."""
    peers = None
    if recipe.reduce_amax and dist.is_initialized():
        group = dist.group.WORLD if group is None else group
        peers = group if group is not None and group.size() > 1 else None
    return UpdateRule(recipe, FORWARD_DTYPE, peers), UpdateRule(
        recipe, gradient_dtype(recipe), peers
    )


# Each module that ran, with the groups that gather its FP8 inputs, and so need one scale.
_Ran = dict[ModuleScales, tuple[ProcessGroup, ...]]


class Updates:
    """Collects the updates due in one direction. Modules with equal rules share their kernels."""

    def __init__(self, direction: str) -> None:
        self._direction = direction
        self._batches: dict[Hashable, tuple[UpdateRule, _Ran]] = {}
        # Of a forward: what its backward has to reduce, whichever modules that reaches.
        self.gradient_rules: dict[Hashable, UpdateRule] = {}
        self.is_done = False

    def expect(self, forward: UpdateRule, backward: UpdateRule | None) -> None:
        """Commits this rank to a context's reductions, even if it runs no module under it."""
        self.batch(forward)
        if backward is not None and backward.peers is not None:
            self.gradient_rules[backward.key()] = backward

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
        is_shared = rule.peers is not None or any(ran.values())
        amaxes = _agreed_by_gatherers(ran, histories) if is_shared else {}
        if rule.peers is not None:
            roster = roster_of(rule.peers)
            amaxes = roster.largest(amaxes, self._direction, rule.peers)
            for scales in (each for each in amaxes if each not in ran):
                length = rule.recipe.amax_history_len
                histories[scales] = self._of_absent(scales, roster.device, length)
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


def _agreed_by_gatherers(
    ran: _Ran, histories: dict[ModuleScales, ScaleHistory]
) -> dict[ModuleScales, Tensor]:
    amaxes = {scales: history.amax_history[0] for scales, history in histories.items()}
    for group in dict.fromkeys(group for groups in ran.values() for group in groups):
        members = [scales for scales, groups in ran.items() if group in groups]
        rows = [amaxes[scales] for scales in members]
        amaxes.update(zip(members, reduced(rows, group, rows[0].device)))
    return amaxes


# A backward holds its entry through its callback, which it drops if it raises.
_by_backward: WeakValueDictionary[int | None, Updates] = WeakValueDictionary()


def _after_this_backward() -> Updates:
    updates = _by_backward.get(backward := autograd_state.backward_id())
    if updates is None:
        updates = _by_backward[backward] = Updates("bwd")
        autograd_state.after_backward(updates.run)
    return updates


@dataclass(frozen=True)
class DelayedGradientCast:
    """Gives the gradient's cast as of now, and has the scale updated when backward ends."""

    scales: ModuleScales
    slot: int
    rule: UpdateRule
    all_rules: dict[Hashable, UpdateRule]  # of its forward
    device: torch.device
    outer: Updates | None = None

    def __call__(self) -> KnownScale:
        updates = self.outer if self.outer and not self.outer.is_done else _after_this_backward()
        for rule in self.all_rules.values():
            updates.batch(rule)
        updates.batch(self.rule)[self.scales] = ()
        history = self.scales.adapted("bwd", self.device, self.rule.recipe.amax_history_len)
        return history.cast(self.slot, self.rule.dtype, records_amax=True)

    def within_this_backward(self) -> "DelayedGradientCast":
        """Returns a copy whose scale is updated when the running backward ends.

        A reentrant checkpoint runs a backward of its own, whose end is not the step's.
        """
        return replace(self, outer=self.outer or _after_this_backward())

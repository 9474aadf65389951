"""Tells which backward calls must join a reduction though they reach no FP8 module on this rank.

Note [Debts]: a rank that opens a delayed context with peers owes them a reduction of gradient
amaxes at the end of each backward that reaches a module of that context on any rank. It cannot ask
them which those are without making the host wait at every step. So it goes by its own graph, and
pays for each backward that passes through the context. If it has run no module and calls no
backward, it pays when its next context ends.
"""

import bisect
import math
from collections import deque
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from .._torch import autograd_state, backward_calls, private
from ..common_types import ProcessGroup
from .update_rules import UpdateRule

_REMEMBERED = 1024  # contexts


class Debt:
    """Holds the reductions that an outermost context commits this rank's backward to."""

    def __init__(self) -> None:
        self.is_idle = True  # no module has run that a backward could reach
        self.is_paid = False  # at least once
        # A debt outlives its graph, and must not keep a destroyed group in use.
        self._rules: WeakKeyDictionary[ProcessGroup, list[UpdateRule]] = WeakKeyDictionary()
        # The numbers of the autograd nodes that are made inside the context.
        self._first: int = private.node_count()
        self._end = math.inf

    def add(self, rule: UpdateRule) -> None:
        assert rule.peers is not None
        rules, alone = self._rules.setdefault(rule.peers, []), rule._replace(peers=None)
        if all(each.key() != alone.key() for each in rules):
            rules.append(alone)

    def rules(self) -> list[UpdateRule]:
        """Returns the rules to reduce under, in their turn."""
        found = [rule._replace(peers=key) for key, rules in self._rules.items() for rule in rules]
        return sorted(found, key=UpdateRule.turn)

    def close(self) -> None:
        self._end = private.node_count()

    def is_crossed_by(self, nodes: Sequence[int]) -> bool:
        """Returns whether a graph has a node from the context, or the one on each side of it."""
        index = bisect.bisect_left(nodes, self._first)
        if index == len(nodes):
            return False
        has_the_previous = index > 0 and nodes[index - 1] == self._first - 1
        return nodes[index] < self._end + has_the_previous


class DebtLedger:
    """Lists the debts of one thread's latest contexts, oldest first."""

    def __init__(self) -> None:
        self.debts: deque[Debt] = deque(maxlen=_REMEMBERED)

    def overdue(self, latest: Debt) -> Debt | None:
        """Returns the debt before this one, if the rank may have skipped the backward for it."""
        previous = next((each for each in reversed(self.debts) if each is not latest), None)
        return previous if previous and previous.is_idle and not previous.is_paid else None

    def due_after(self, roots: backward_calls.Roots, has_reached_fp8: bool) -> list[Debt]:
        """Returns the debts that a backward pays beside those whose modules it has reached."""
        unpaid = [debt for debt in self.debts if debt.is_idle and not debt.is_paid]
        owed = unpaid if has_reached_fp8 else list(self.debts)
        if roots.keeps_graph and roots.has_inputs:  # one rank alone may ask for a few gradients
            owed = [debt for debt in owed if debt.is_idle]
        if not owed:
            return []
        nodes = sorted(map(autograd_state.node_number, backward_calls.nodes_behind(roots)))
        crossed = [debt for debt in owed if debt.is_crossed_by(nodes)]
        # What an idle context has computed may well be unused, as a router's scores are then.
        return crossed if crossed or has_reached_fp8 else unpaid[:1]

    def settle(self, paid: Collection[Debt]) -> None:
        """Notes that these are paid, and writes off the older ones, which had no backward."""
        is_older = False
        for debt in reversed(self.debts):
            is_older = is_older or debt in paid
            debt.is_paid |= is_older

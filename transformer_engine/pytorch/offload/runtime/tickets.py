"""Defines what autograd holds for each save, and keeps that true when ``.data`` is assigned."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._torch import private, saved_hooks
from ..._torch.transforms import unobserved
from ..tensors.packed import PackedInPlace


class Ticket(list[Any]):
    """Holds a packed tensor, its pass, its layer and its position. The middle two may be None."""

    __slots__ = ("__weakref__",)


class Tickets(dict[int, list[tuple[weakref.ref[Tensor], weakref.ref[Ticket]]]]):
    """Maps the ``id`` of each tensor that a pass has saved to its tickets. It keeps none alive."""

    def issue(self, tensor: Tensor, *fields: Any) -> Ticket:
        ticket = Ticket(fields)
        self.setdefault(id(tensor), []).append((weakref.ref(tensor), weakref.ref(ticket)))
        return ticket

    def of(self, tensor: Tensor) -> list[Ticket]:
        found = [ticket() for saved, ticket in self.get(id(tensor), ()) if saved() is tensor]
        return [ticket for ticket in found if ticket is not None]


class Reassignments:
    """Gives backward the new ``.data`` of a tensor that was saved, as autograd does.

    Autograd keeps an operator's input itself, but only an alias of its result. We keep aliases of
    both, since the tensor itself could make a cycle that no collector sees.
    """

    def __init__(self, passes: Callable[[], Sequence[Any]]) -> None:
        self._passes = passes

    @unobserved
    def before_data_assignment(self, tensor: Tensor, source: Tensor) -> None:
        tickets = [ticket for each in self._passes() for ticket in each.tickets.of(tensor)]
        if not tickets:
            return
        with private.no_torch_function():
            node = tensor.grad_fn
        as_results = set() if node is None else set(map(id, saved_hooks.packed_by(node)))
        for ticket in tickets:
            if id(ticket) not in as_results:
                ticket[0] = PackedInPlace(source.data)

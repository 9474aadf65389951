"""The questions that the runtime asks of a policy, and the form of the answers."""

import math
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ..params.offloader import ParamOffloader
from ..params.optimizers import OptimizerState
from ..tensors.log import LayerState, PassLog, SavedStorage
from ..tensors.resources import DeviceResources
from .memory import MemoryModel


class Move(Enum):
    OFFLOAD = auto()  # start copying it to a store
    EVICT = auto()  # free its device memory, first sending it if need be
    PREFETCH = auto()  # start copying it back


OFFLOAD, EVICT, PREFETCH = Move  # looking up an enum's member is slow

# Orders may be lazy: each is carried out before the next is asked for, so a policy can stop as soon
# as the ledger shows that it has made room.
Orders = Iterable[tuple[Move, SavedStorage]]


def orders(move: Move, storages: Iterable[SavedStorage]) -> Orders:
    return [(move, saved) for saved in storages]


class PassPolicy:
    """The answers for one pass, asked in the order below. This one leaves everything where it is.

    It owns the pass's cap and queues. It reads the log and the ledger, and writes neither.
    """

    cap: float = math.inf  # on the resident bytes of all passes, while this one runs
    device_room: float = math.inf  # if it is known. Unlike the cap, it may be less than a layer.
    budget_bytes: int | None = None  # what the report holds the peak against
    is_timed = False  # the trace is to have a tick for each node
    tries_replays = False  # each of the open layer's is to be tried, and described in the log
    recomputes = False  # it may drop tensors, in some layer of some pass
    awaits_size = False  # it has yet to see an activation

    def __init__(self, log: PassLog) -> None:
        self._log = log
        self.verified: dict[str, float | None] = {}  # of the open layer's replays so far

    @property
    def soft_cap(self) -> float:
        """Only the running layer's own tensors may take the resident bytes past it."""
        return self.cap if self.cap < self.device_room else self.device_room

    # Forward

    def begin_layer(self) -> Orders:
        return ()

    def begin_node(self) -> Orders:
        """Another node of the open layer is about to save its tensors."""
        return ()

    def take_size_from(self, saved: SavedStorage) -> None:
        """Asked of each new storage for as long as ``awaits_size``."""

    def admit(self, nbytes: int) -> Orders:
        """Makes room for bytes that are about to pass the soft cap."""
        return ()

    def may_offload_early(self) -> bool:
        """Whether the open layer might send anything before it ends."""
        return False

    def offload_early(self, filled: list[SavedStorage]) -> Orders:
        """Asked once of each storage that is filled before its layer ends."""
        return ()

    def wants_operators(self, part: str | None = None) -> bool:
        """Whether to observe the open layer, or this child of it, which costs the host time."""
        return False

    def wants_operator(self, operator: str) -> bool:
        """Whether it may want a replay of any call of this one, such as ``mm``."""
        return False

    def wants_replay(self, name: str) -> bool:
        return False

    def record_verified(self, verified: Mapping[str, float | None]) -> None:
        """The seconds that each new replay of the open layer took, or None if it failed."""

    def review_layer(self) -> None:
        """The open layer has saved all that it will, and has dropped nothing yet."""

    def trusts(self, name: str) -> bool:
        """Whether this replay has passed a trial, and so may serve those that are wanted."""
        return False

    def replays_to_drop(self) -> Mapping[str, tuple[str, ...]]:
        """The replays whose products are to be dropped, with the plan's names for their sources."""
        return {}

    def end_layer(self) -> Orders:
        return ()

    def leave_layers(self) -> Orders:
        """The loss may run next: the last layer has ended, or a backward has."""
        return ()

    def end_forward(self) -> Orders:
        """No more layers will come. Only a model's hooks can tell."""
        return ()

    # Backward

    def record_backward(self) -> None:
        """The pass has not been dropped: its first backward begins."""

    def may_keep_everything(self) -> bool:
        """Whether freeing nothing is as the user would wish."""
        return False

    def why_nothing_moved(self) -> str | None:
        """A reason that lies with the policy, if there is one."""
        return None

    def begin_backward(self) -> None:
        """Left out, with ``before_node``, if everything is on the device and nothing is timed."""

    def before_node(self, layer: LayerState, position: int) -> Orders:
        return ()

    def derive(self, log: PassLog) -> "PassPolicy":
        """The policy for what this backward saves in turn, when it builds a graph."""
        return PassPolicy(log)

    def pause_backward(self) -> None:
        """The node that was running has ended, and no other of this pass has begun."""

    def end_backward(self) -> str | None:
        """Returns a warning if the budget was too low to be met."""
        return None


class Surroundings(NamedTuple):
    """What an engine gives its policy to read."""

    resources: DeviceResources
    memory: MemoryModel
    optimizers: OptimizerState
    offloader: ParamOffloader | None  # None for a context, which is never told its model


class Policy:
    """One way of offloading. The engine has one, and asks it for a ``PassPolicy`` for each pass."""

    is_manual = False  # the user gives the orders, and numbers layers across microbatches
    recompute = False  # its plans may drop tensors
    has_memory_budget = False
    remedy = ""  # what the user could change, to hold fewer saved tensors

    @property
    def is_settled(self) -> bool:
        """Whether later steps will be like the next one."""
        return True

    def begin_pass(self, log: PassLog, streamed_bytes: int) -> PassPolicy:
        """Takes a new pass, whose backward will prefetch so much of weights and gradients."""
        raise NotImplementedError

    def probe(self) -> Callable[[], None] | None:
        """What to call after each node of the loss's backward, if that is being measured."""
        return None

    def record_out_of_memory(self) -> str:
        """Returns the ``remedy``, if it would help."""
        return self.remedy


PolicyMaker = Callable[[Surroundings], Policy]

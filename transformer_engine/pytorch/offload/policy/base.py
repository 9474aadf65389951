"""Defines the questions that the runtime asks of a policy, and the form of the answers."""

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
    EVICT = auto()  # free its device memory, first offloading it if need be
    PREFETCH = auto()  # start copying it back


OFFLOAD, EVICT, PREFETCH = Move  # looking up an enum's member is slow

# Orders may be lazy: each is carried out before the next is asked for, so a policy can stop as soon
# as the ledger shows that it has made room.
Orders = Iterable[tuple[Move, SavedStorage]]


def orders(move: Move, storages: Iterable[SavedStorage]) -> Orders:
    return [(move, saved) for saved in storages]


class PassPolicy:
    """Answers for one pass, in the order below. This base class leaves everything where it is.

    It owns the pass's cap and queues. It reads the log and the ledger, and writes neither.
    """

    cap: float = math.inf  # on the resident bytes of all passes, while this one runs
    device_room: float = math.inf  # if it is known. Unlike the cap, it may be less than a layer.
    budget_bytes: int | None = None  # what the report holds the peak against
    is_timed = False  # the trace is to have a tick for each node
    tries_replays = False  # the open layer's replays are to be verified, and described in the log
    is_measuring = False  # it drops all that it can
    recomputes = False  # it may drop tensors, in some layer of some pass
    awaits_size = False  # it has yet to see an activation

    def __init__(self, log: PassLog) -> None:
        self._log = log
        self.verified: dict[str, float | None] = {}  # of the open layer's replays so far

    @property
    def soft_cap(self) -> float:
        """Returns the limit that only the running layer's own tensors may pass."""
        return self.cap if self.cap < self.device_room else self.device_room

    # Forward

    def begin_layer(self) -> Orders:
        return ()

    def begin_node(self) -> Orders:
        """Returns the orders that are due before the next node saves its tensors."""
        return ()

    def take_size_from(self, saved: SavedStorage) -> None:
        """Takes each new storage while ``awaits_size``, to tell the size of the batch."""

    def admit(self, nbytes: int) -> Orders:
        """Makes room for bytes that are about to pass the soft cap."""
        return ()

    def may_offload_early(self) -> bool:
        """Returns whether the open layer might offload anything before it ends."""
        return False

    def offload_early(self, final: list[SavedStorage]) -> Orders:
        """Returns the orders for storages that the program has let go of in the open layer."""
        return ()

    def wants_operators(self, part: str | None = None) -> bool:
        """Returns whether to observe the open layer, or its child ``part``, which costs time."""
        return False

    def wants_operator(self, operator: str) -> bool:
        """Returns whether it may want to replay any call of ``operator``, such as ``mm``."""
        return False

    def wants_replay(self, name: str) -> bool:
        return False

    def record_verified(self, verified: Mapping[str, float | None]) -> None:
        """Records the seconds that each new replay took, or None if it failed verification."""

    def review_layer(self) -> None:
        """Looks at the open layer once it has saved everything, and before it drops anything."""

    def trusts(self, name: str) -> bool:
        """Returns whether a replay has passed verification, and so may feed the wanted ones."""
        return False

    def replays_to_drop(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the replays whose products to drop, with the plan's names for their sources."""
        return {}

    def end_layer(self) -> Orders:
        return ()

    def leave_layers(self) -> Orders:
        """Makes room for the loss, which may run after the last layer or after a backward."""
        return ()

    def end_forward(self) -> Orders:
        """Returns the orders for when no more layers will come, as only a model's hooks know."""
        return ()

    # Backward

    def record_backward(self) -> None:
        """Records that the pass's first backward begins."""

    def may_keep_everything(self) -> bool:
        """Returns whether freeing nothing is as the user would wish."""
        return False

    def why_nothing_moved(self) -> str | None:
        """Returns the policy's own reason for freeing nothing, if it has one."""
        return None

    def begin_backward(self) -> None:
        """Prepares for ``before_node``. Both are skipped if nothing is absent or timed."""

    def before_node(self, layer: LayerState, position: int) -> Orders:
        return ()

    def derive(self, log: PassLog) -> "PassPolicy":
        """Returns the policy for what a backward with ``create_graph=True`` saves in turn."""
        return PassPolicy(log)

    def pause_backward(self) -> None:
        """Records that the running node has ended, and no other of this pass has begun."""

    def end_backward(self) -> str | None:
        """Returns a warning if the budget was too low to be met."""
        return None


class Surroundings(NamedTuple):
    """Holds what an engine gives its policy to read."""

    resources: DeviceResources
    memory: MemoryModel
    optimizers: OptimizerState
    offloader: ParamOffloader | None  # None for a context, which is never told its model


class Policy:
    """Implements one way of offloading, by giving the engine a ``PassPolicy`` for each pass."""

    is_manual = False  # the user gives the orders, and numbers layers across microbatches
    recompute = False  # its plans may drop tensors
    has_memory_budget = False
    remedy = ""  # what the user could change, to hold fewer saved tensors
    loosening = ""  # and to hold more, as a clause

    def begin_pass(self, log: PassLog, streamed_bytes: int) -> PassPolicy:
        """Returns the policy of a pass whose backward prefetches ``streamed_bytes`` of state."""
        raise NotImplementedError

    def record_out_of_memory(self) -> str:
        """Returns the ``remedy``, if it would help."""
        return self.remedy


PolicyMaker = Callable[[Surroundings], Policy]

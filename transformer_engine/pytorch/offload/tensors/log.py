"""Lists what a pass saved, layer by layer. A log holds no memory, so it may outlive the graph.

Only ``runtime`` writes these records. The policy and the report read them.

Note [Positions]
A *position* numbers the autograd nodes of a pass that saved something, from 0. Forward counts up,
and backward visits the same positions in reverse.
"""

import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum

import torch

from ..plan.records import Action, ReplayRecord, TensorRecord
from .handle import Handle, Stay
from .trace import Trace


class Role(Enum):
    """Says what a saved tensor is, and so what the engine may do with it."""

    MAY_OFFLOAD = "activation"  # keep or move; the role of anything undeclared
    RECOMPUTABLE = "recomputable"  # the same, or drop and replay
    WEIGHT = "weight"  # move only with offload_weights
    MUST_STAY = "must stay"  # only report


class SavedStorage:
    """Describes one storage in one pass: its name, when backward needs it, and where it went."""

    # Defaults on the class keep a record cheap to make.
    title = ""  # what reports call it, if not by its name
    is_saved = True  # if not, only a replay holds it
    is_declared = False  # by one of our modules
    let_go_at: int | None = None  # the position by which the program had, if in its own layer
    was_saved_whole = False  # the first view to be saved covered all of the storage
    is_duplicate = False  # another record accounts for the same bytes
    # Where it was between forward and backward:
    action = Action.KEEP
    is_freed = is_spilled = False
    is_held = False  # it was to leave, but the program could still reach it
    stayed_because: Stay | None = None

    def __init__(self, name: str, role: Role, handle: Handle, position: int, version: int) -> None:
        self.name = name  # unique in its layer
        self.role = role
        self.version = version
        self.handle: weakref.ref[Handle] = handle.charge
        self.nbytes = handle.nbytes
        self.saved_first = self.saved_last = position
        # Wider than the above if replays read it: backward needs it from `last` down to `first`.
        self.first = self.last = position

    def record_need(self, need: range) -> None:
        """Records that a replay reads the storage at the positions in ``need``."""
        self.first = min(self.first, need[0])
        self.last = max(self.last, need[-1])

    @property
    def resident_bytes(self) -> int:
        handle = self.handle()
        return 0 if handle is None else handle.charge.nbytes

    @property
    def awaits_offload(self) -> bool:
        """Returns whether offloading it would start a copy."""
        handle = self.handle()
        if handle is None or handle.storage is None:
            return False
        return not (handle.stored or handle.replay or handle.stays_because)

    @property
    def is_absent(self) -> bool:
        """Returns whether it is still needed, and is offloaded or dropped."""
        handle = self.handle()
        return handle is not None and handle.storage is None


class Records(dict[int, SavedStorage]):
    """Maps each storage's ``id`` to its latest record in a pass. Recorders add to it."""

    def find(self, storage: torch.UntypedStorage) -> tuple[SavedStorage, Handle] | None:
        """Returns the storage's record and handle, which has to confirm it since ids are reused."""
        saved = self.get(id(storage))
        handle = None if saved is None else saved.handle()
        return (saved, handle) if saved and handle and handle.stands_for(storage) else None


@dataclass(eq=False)
class LayerState:
    """Describes one run of one layer."""

    index: int  # in the pass
    first_position: int
    last_position: int = -1
    is_closed: bool = False  # its forward has ended
    storages: list[SavedStorage] = field(default_factory=list)
    nbytes: int = 0  # all that it saved
    small_bytes: int = 0  # the part of that which has no records, and stays
    parameters: dict[str, int] = field(default_factory=dict)  # those that must stay, by name
    module: int | None = None  # its place among the layers of enable_offload...
    module_ends_at: int = -1  # ...and the position at which its forward returned
    origin: int | None = None  # in a derived pass, the index of the layer whose backward this is
    # Filled if its replays were verified:
    replays: list[ReplayRecord] = field(default_factory=list)
    unsaved_sources: list[TensorRecord] = field(default_factory=list)
    unheld_sources: Container[str] = ()  # those of them that this pass has let go of already
    failed_replays: Container[str] = ()
    reads: list[int] = field(default_factory=list)  # from the device: see ``Window``


@dataclass(frozen=True)
class Memory:
    """Holds the peak of each kind of memory in a step. Its fields are public keys of the report."""

    budget_bytes: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    saved_bytes: int
    working_bytes: int  # the most in a layer
    loss_bytes: int  # the most between the last layer's forward and its backward
    other_bytes: int  # whatever else was there when the pass began
    tiles_layers: bool
    tiles_loss: bool
    streamed_gradients_bytes: int = 0  # these two are offloaded
    streamed_optimizer_bytes: int = 0


@dataclass(eq=False)
class PassLog:
    """Describes one forward pass, and the passes that its backwards derived from it."""

    trace: Trace
    layers: list[LayerState] = field(default_factory=list)
    position: int = -1  # of the latest node that saved something
    budget_bytes: int | None = None
    step: Memory | None = None  # under memory_budget, once it has had a backward
    earlier_gradients_bytes: int = 0  # that the microbatches before it had left
    is_audited: bool = False  # its records say for good what became of each storage
    has_checkpoints: bool = False
    other_holders: set[str] = field(default_factory=set)  # what keeps tensors that we cannot see
    derived: list["PassLog"] = field(default_factory=list)

    @property
    def saved_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def storages(self) -> list[SavedStorage]:
        """Returns the closed layers' storages, in the order in which they were saved."""
        return [saved for layer in self.layers if layer.is_closed for saved in layer.storages]

    def with_derived(self) -> list["PassLog"]:
        return [self, *(log for child in self.derived for log in child.with_derived())]

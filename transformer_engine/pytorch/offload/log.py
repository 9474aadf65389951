"""What happened to each tensor of a pass. It holds no memory, so it may outlive the graph."""

import weakref
from dataclasses import dataclass, field

from .handle import Handle
from .records import Action, ReplayRecord
from .roles import Role
from .trace import Trace


class Entry:
    """One storage in one pass. A position counts the autograd nodes that saved something."""

    action = Action.KEEP
    is_saved = True  # if not, only a replay holds it
    title = ""  # for reports, if a better name came after plans had used the first
    is_freed = False
    is_duplicate = False  # an earlier layer saved the same storage, and dropped it
    is_saved_again = False  # that earlier layer's entry, which should not be dropped next time
    note: str | None = None  # why it stayed
    ready_with_node = False  # it was filled by the time it was saved

    def __init__(self, name: str, role: Role, handle: Handle, position: int, version: int) -> None:
        self.name, self.role, self.version = name, role, version
        self.handle = weakref.ref(handle)
        self.nbytes = handle.nbytes
        self.saved_first = self.saved_last = position
        # Wider than the above if replays read it: backward needs it from `last` down to `first`.
        self.first = self.last = position

    def audit(self) -> None:
        """Notes where the storage is now."""
        if (handle := self.handle()) is not None:
            self.note = self.note or handle.stays_because
            if handle.storage is None:
                self.is_freed = handle.is_freed
                self.action = Action.RECOMPUTE if handle.recipe else Action.OFFLOAD


@dataclass
class LayerLog:
    index: int  # in the pass
    first_position: int
    last_position: int = -1
    entries: list[Entry] = field(default_factory=list)
    module: int | None = None  # its place among the layers of enable_offload...
    module_ends_at: int = -1  # ...and the position at which its forward returned
    nbytes: int = 0  # all that it saved
    small_bytes: int = 0
    parameters: dict[str, int] = field(default_factory=dict)  # those that must stay, by name
    # Filled while the layer is being profiled:
    replays: list[ReplayRecord] = field(default_factory=list)
    unsaved_sources: dict[str, int] = field(default_factory=dict)


@dataclass
class PassLog:
    trace: Trace
    layers: list[LayerLog] = field(default_factory=list)
    budget_bytes: int | None = None
    is_audited: bool = False

    def has_absences(self) -> bool:
        handles = (entry.handle() for layer in self.layers for entry in layer.entries)
        return any(handle is not None and handle.storage is None for handle in handles)

    def audit(self) -> None:
        """Notes the state between forward and backward, when the most is away."""
        if not self.is_audited:
            for layer in self.layers:
                for entry in layer.entries:
                    entry.audit()

"""What the planner is told and what it answers: plain data, with no tensor in it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Action(Enum):
    KEEP = "keep"
    OFFLOAD = "offload"
    RECOMPUTE = "recompute"


@dataclass(frozen=True)
class TensorRecord:
    """One storage. Its times are shares of its layer's forward, which backward runs in reverse."""

    name: str  # unique in its layer
    nbytes: int
    saved_at: float = 1.0
    ready_at: float = 1.0  # when the program has let go of it, and it may be offloaded
    needed_at: float = 1.0  # when backward has to have it
    freed_at: float = 0.0  # when backward is done with it
    saved: bool = True  # if not, it is held only when a chosen replay reads it
    is_weight: bool = False  # a weight or a copy of one, whose size does not depend on the batch
    can_be_held: bool = True  # if not, it is overwritten later, and a reader has to replay it
    can_leave: bool = True  # if not, it is an unsaved source that is too small to offload


@dataclass(frozen=True)
class ReplayRecord:
    """A way to make some of a layer's tensors again from others."""

    name: str
    products: tuple[str, ...]
    sources: tuple[str, ...]  # one for each input, and empty where the planner has no say
    seconds: float
    operator: str = ""  # the torch operator, if it is one, for which the layer has to be observed
    reads_only_weights: bool = False

    @property
    def part(self) -> str:
        """Returns the layer's child that an operator runs in, from the path in its name."""
        return self.name.partition(":")[0].partition(".")[0]


class Window(NamedTuple):
    """When a layer may offload: see Note [Windows]. A moment counts its nodes that have saved."""

    reads: tuple[int, ...]  # the moments at which the layer reads from the device
    opens_after: int | None  # the read that opens the window, if there is any
    seconds: float


class Burst(NamedTuple):
    """The offloads that start together in one layer."""

    after_nodes: int | None  # the moment at which its window opens
    nbytes: float


@dataclass(frozen=True)
class LayerRecord:
    tensors: tuple[TensorRecord, ...]
    replays: tuple[ReplayRecord, ...]  # sources before the replays that read them
    forward_seconds: float
    backward_seconds: float
    fixed_bytes: int = 0  # saved, but too small to move or marked to stay
    window: Window | None = None  # set if it or a later layer reads from the device

    @functools.cached_property
    def saved_bytes(self) -> int:
        return self.fixed_bytes + sum(tensor.nbytes for tensor in self.tensors if tensor.saved)


class Bandwidth(NamedTuple):
    """The PCIe link's bytes per second each way, and the space in host memory and on disk."""

    offload: float
    prefetch: float
    seconds_per_byte: float = 0.0  # the compute time that a copy costs, even if nothing waits
    host_bytes: float = math.inf  # what is offloaded beyond this goes to the disk
    disk_seconds_per_byte: float = 0.0  # the host's wait for the disk, to write and to read
    disk_bytes: float = math.inf


class ActivationLimit(NamedTuple):
    """The most resident bytes at two times of a step."""

    cap: int  # while a layer runs, forward or backward
    between: float = math.inf  # from the last layer's forward to its backward, when the loss runs


@dataclass(frozen=True)
class LayerPlan:
    actions: Mapping[str, Action]
    replays: Mapping[str, tuple[str, ...]]  # with their sources
    operators: frozenset[str] = frozenset()  # the torch operators that it replays
    parts: frozenset[str] = frozenset()  # the layer's children in which those run
    otherwise: Action = Action.OFFLOAD  # for a tensor that the plan has not heard of
    burst: Burst | None = None  # with none, each offload starts as soon as it can


@dataclass(frozen=True)
class Plan:
    layers: tuple[LayerPlan, ...]
    peak_bytes: int
    extra_seconds: float
    offloaded_bytes: int

    @property
    def keeps_everything(self) -> bool:
        return not (self.offloaded_bytes or any(layer.replays for layer in self.layers))

"""Defines the rows and totals of a report, whose fields are the public keys of its dict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ....common.sizes import format_bytes
from ..plan.records import Action
from ..platform.settings import SMALLEST_MOVED
from ..tensors.log import LayerState, Role
from ..tensors.log import Memory as Memory  # under which name reports have pickled it


@dataclass(frozen=True)
class Row:
    layer: int
    name: str
    role: str
    action: str
    bytes: int
    freed: bool = False
    note: str | None = None


@dataclass(frozen=True)
class Totals:
    saved_bytes: int = 0
    kept_bytes: int = 0
    offloaded_bytes: int = 0
    recomputed_bytes: int = 0
    freed_bytes: int = 0
    streamed_weight_bytes: int = 0
    peak_resident_bytes: int = 0
    budget_bytes: int | None = None
    host_bytes: int = 0
    pinned_bytes: int = 0
    disk_bytes: int = 0
    send_bytes_per_second: float | None = None
    fetch_bytes_per_second: float | None = None
    stall_seconds: float = 0.0
    recompute_seconds: float = 0.0


def rows_of(layer: LayerState) -> Iterator[Row]:
    """Yields a row for each storage of ``layer``, and then those for the tensors that stay."""
    index = layer.index if layer.origin is None else layer.origin
    seen: Counter[str] = Counter()
    for saved in [saved for saved in layer.storages if not saved.is_duplicate]:
        title = saved.title or saved.name
        seen[title] += 1
        name = title if seen[title] == 1 else f"{title}#{seen[title]}"
        note = None if saved.stayed_because is None else saved.stayed_because.value
        if saved.is_held or (saved.action is not Action.KEEP and not saved.is_freed):
            note = "other code still holds it"
        role = Role.RECOMPUTABLE if saved.action is Action.RECOMPUTE else saved.role
        yield Row(index, name, role.value, saved.action.value, saved.nbytes, saved.is_freed, note)
    keep = Action.KEEP.value
    if layer.small_bytes:
        name = "small tensors" if layer.origin is None else "backward's small tensors"
        note = f"each under {format_bytes(SMALLEST_MOVED)}, or a thin slice"
        yield Row(index, name, Role.MAY_OFFLOAD.value, keep, layer.small_bytes, note=note)
    for name, nbytes in layer.parameters.items():
        yield Row(index, name, Role.MUST_STAY.value, keep, nbytes)

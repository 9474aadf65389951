"""The rows and totals of a report. Their fields are the public keys of its dict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ....common.sizes import format_bytes
from ..params.offloader import ParamOffloader
from ..plan.records import Action
from ..platform.settings import SMALLEST_MOVED
from ..tensors.ledger import Ledger
from ..tensors.log import LayerState, PassLog, SavedStorage, StepMemory
from ..tensors.resources import DeviceResources
from ..tensors.roles import Role
from ..tensors.trace import Activity, Span, TransferSpan, speed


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


@dataclass(frozen=True)
class Memory:
    """The most that each kind took in a step under ``memory_budget``, though not all at once."""

    budget_bytes: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    saved_bytes: int
    working_bytes: int
    loss_bytes: int
    other_bytes: int
    tiles_layers: bool
    tiles_loss: bool
    streamed_gradients_bytes: int = 0  # these two live off the device
    streamed_optimizer_bytes: int = 0


def memory_of(step: StepMemory, ledger: Ledger) -> Memory:
    visiting = step.visiting_weights_bytes + step.visiting_gradients_bytes  # a watch counts them
    return Memory(
        budget_bytes=step.budget_bytes,
        weights_bytes=step.weights_bytes + step.visiting_weights_bytes,
        gradients_bytes=step.gradients_bytes + step.visiting_gradients_bytes,
        optimizer_bytes=step.optimizer_bytes,
        saved_bytes=ledger.peak,
        working_bytes=max(0, step.working_bytes - visiting),
        loss_bytes=step.loss_bytes,
        other_bytes=step.other_bytes,
        tiles_layers=step.tiles_layers,
        tiles_loss=step.tiles_loss,
        streamed_gradients_bytes=step.streamed_gradients_bytes,
        streamed_optimizer_bytes=step.streamed_optimizer_bytes,
    )


def rows_of(log: PassLog) -> list[Row]:
    return [row for each in log.with_derived() for layer in each.layers for row in _rows(layer)]


def totals_of(
    log: PassLog,
    rows: Sequence[Row],
    timeline: tuple[Sequence[Span], list[TransferSpan]],
    resources: DeviceResources,
    offloader: ParamOffloader | None,
    share: float,
) -> Totals:
    stores = resources.stores
    spans, transfers = timeline
    by_action: Counter[str] = Counter()
    for row in rows:
        by_action[row.action] += 0 if row.role == Role.MUST_STAY.value else row.bytes
    budgets = [each.budget_bytes for each in log.with_derived() if each.budget_bytes is not None]
    return Totals(
        saved_bytes=by_action.total(),
        kept_bytes=by_action[Action.KEEP.value],
        offloaded_bytes=by_action[Action.OFFLOAD.value],
        recomputed_bytes=by_action[Action.RECOMPUTE.value],
        freed_bytes=sum(row.bytes for row in rows if row.freed),
        streamed_weight_bytes=0 if offloader is None else offloader.offloaded_weight_bytes(),
        peak_resident_bytes=resources.ledger.peak,
        budget_bytes=max(budgets, default=None),
        host_bytes=0 if stores.pool is None else int(share * stores.pool.size),
        pinned_bytes=int(share * stores.pinned_bytes),
        disk_bytes=int(share * stores.disk_bytes()),
        send_bytes_per_second=speed(transfers, outbound=True),
        fetch_bytes_per_second=speed(transfers, outbound=False),
        stall_seconds=_seconds(spans, Activity.STALL),
        recompute_seconds=_seconds(spans, Activity.REPLAY),
    )


def _seconds(spans: Sequence[Span], activity: Activity) -> float:
    return sum(span.end - span.start for span in spans if span.activity is activity)


def _rows(layer: LayerState) -> list[Row]:
    index = layer.index if layer.origin is None else layer.origin
    rows = []
    seen: Counter[str] = Counter()
    for saved in [saved for saved in layer.storages if not saved.is_duplicate]:
        title = saved.title or saved.name
        seen[title] += 1
        rows.append(_row(index, title if seen[title] == 1 else f"{title}#{seen[title]}", saved))
    keep = Action.KEEP.value
    if layer.small_bytes:
        name = "small tensors" if layer.origin is None else "backward's small tensors"
        note = f"each under {format_bytes(SMALLEST_MOVED)}, or a thin slice"
        rows.append(Row(index, name, Role.MAY_OFFLOAD.value, keep, layer.small_bytes, note=note))
    for name, nbytes in layer.parameters.items():
        rows.append(Row(index, name, Role.MUST_STAY.value, keep, nbytes))
    return rows


def _row(layer: int, name: str, saved: SavedStorage) -> Row:
    note = None if saved.stayed_because is None else saved.stayed_because.value
    if saved.action is not Action.KEEP and not saved.is_freed:
        note = "other code still holds it"
    role = Role.RECOMPUTABLE if saved.action is Action.RECOMPUTE else saved.role
    return Row(layer, name, role.value, saved.action.value, saved.nbytes, saved.is_freed, note)

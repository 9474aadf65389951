"""What a pass kept, moved and recomputed, as a table and as a dict."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

from .engine import Engine
from .log import Entry, LayerLog
from .records import Action
from .roles import Role
from .sizes import SMALLEST_MOVED, format_bytes
from .trace import Activity, Shipment, Span, speed

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class _Row:
    layer: int
    name: str
    role: str
    action: str
    bytes: int
    freed: bool = False
    note: str | None = None


@dataclass(frozen=True)
class _Totals:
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


@dataclass(frozen=True, repr=False)
class OffloadReport:
    """One forward pass and its backward. ``print`` it for a table."""

    _device: str | None = None
    _rows: Sequence[_Row] = ()
    _totals: _Totals = field(default_factory=_Totals)
    _warnings: Sequence[str] = ()
    _spans: Sequence[Span] = ()
    _shipments: Sequence[Shipment] = ()

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data. Tensor names may change between releases."""
        return {
            "schema_version": SCHEMA_VERSION,
            "device": self._device,
            **asdict(self._totals),
            "tensors": [asdict(row) for row in self._rows],
            "warnings": list(self._warnings),
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws resident memory above the compute and transfer lanes.

        Returns the matplotlib figure, after saving it to ``path`` if that is given.
        """
        from .timeline import draw

        figure = draw(
            self._spans, self._shipments, self._totals.saved_bytes, self._totals.budget_bytes
        )
        if path is not None:
            figure.savefig(os.path.expanduser(path), dpi=110)
        return figure

    def __repr__(self) -> str:
        if self._device is None:
            return "Nothing to report: no forward pass with gradients has run with offloading on."
        return "\n".join([*_table(self._rows), "", *_summary(self._totals), *self._warnings])


def make_report(engine: Engine | None) -> OffloadReport:
    if engine is None or engine.latest is None:
        return OffloadReport()
    log, stores = engine.latest, engine.depot.stores
    log.audit()
    rows = [row for layer in log.layers for row in _layer_rows(layer)]
    spans, shipments = log.trace.spans(), log.trace.shipments()
    by_action: Counter[str] = Counter()
    for row in rows:
        by_action[row.action] += 0 if row.role == Role.MUST_STAY.value else row.bytes
    totals = _Totals(
        saved_bytes=by_action.total(),
        kept_bytes=by_action[Action.KEEP.value],
        offloaded_bytes=by_action[Action.OFFLOAD.value],
        recomputed_bytes=by_action[Action.RECOMPUTE.value],
        freed_bytes=sum(row.bytes for row in rows if row.freed),
        streamed_weight_bytes=engine.streamed_bytes,
        peak_resident_bytes=engine.depot.gauge.peak,
        budget_bytes=log.budget_bytes,
        host_bytes=0 if stores.host is None else stores.host.size,
        pinned_bytes=0 if stores.pinned is None else stores.pinned.pinned_bytes,
        disk_bytes=0 if stores.disk is None else stores.disk.size,
        send_bytes_per_second=speed(shipments, outbound=True),
        fetch_bytes_per_second=speed(shipments, outbound=False),
        stall_seconds=_seconds(spans, Activity.STALL),
        recompute_seconds=_seconds(spans, Activity.REPLAY),
    )
    where = str(engine.depot.device.where)
    return OffloadReport(where, rows, totals, engine.notices.messages, spans, shipments)


def _seconds(spans: Sequence[Span], activity: Activity) -> float:
    return sum(span.end - span.start for span in spans if span.activity is activity)


def _layer_rows(layer: LayerLog) -> list[_Row]:
    rows = [_row(layer.index, entry) for entry in layer.entries if not entry.is_duplicate]
    keep = Action.KEEP.value
    if layer.small_bytes:
        note = f"each under {format_bytes(SMALLEST_MOVED)}, or a thin slice"
        role = Role.MAY_OFFLOAD.value
        rows.append(_Row(layer.index, "small tensors", role, keep, layer.small_bytes, note=note))
    for name, nbytes in layer.parameters.items():
        rows.append(_Row(layer.index, name, Role.MUST_STAY.value, keep, nbytes))
    return rows


def _row(layer: int, entry: Entry) -> _Row:
    is_held = entry.action is not Action.KEEP and not entry.is_freed
    note = "other code still holds it" if is_held else entry.note
    role = Role.RECOMPUTABLE if entry.action is Action.RECOMPUTE else entry.role
    return _Row(
        layer,
        entry.title or entry.name,
        role.value,
        entry.action.value,
        entry.nbytes,
        entry.is_freed,
        note,
    )


def _table(rows: Sequence[_Row]) -> list[str]:
    """One line for each tensor name, saying in which layers it met each fate."""
    tensors: dict[tuple[str, str], list[_Row]] = {}
    for row in rows:
        tensors.setdefault((row.name, format_bytes(row.bytes)), []).append(row)
    lines = [["tensor", "each", "kept in layers", "offloaded", "recomputed", ""]]
    for (name, size), alike in tensors.items():
        fates = [_ranges([row.layer for row in alike if row.action == a.value]) for a in Action]
        notes = {row.note or row.role for row in alike} - {"activation", "recomputable"}
        lines.append([name, size, *fates, "; ".join(sorted(notes))])
    widths = [max(map(len, column)) for column in zip(*lines)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _ranges(layers: Sequence[int]) -> str:
    runs = [
        [layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda p: p[1] - p[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "-"


def _summary(totals: _Totals) -> list[str]:
    def rate(value: float | None) -> str:
        return "unused" if value is None else f"{value / 1e9:.1f} GB/s"

    size = format_bytes
    budget = "" if totals.budget_bytes is None else f", within {size(totals.budget_bytes)}"
    lines = [
        f"saved     {size(totals.saved_bytes)}: {size(totals.kept_bytes)} kept, "
        f"{size(totals.offloaded_bytes)} offloaded, {size(totals.recomputed_bytes)} recomputed",
        f"device    {size(totals.freed_bytes)} freed; at most {size(totals.peak_resident_bytes)} "
        f"resident{budget}",
        f"link      out {rate(totals.send_bytes_per_second)}, "
        f"back {rate(totals.fetch_bytes_per_second)}",
        f"time      {totals.stall_seconds * 1e3:.1f} ms stalled, "
        f"{totals.recompute_seconds * 1e3:.1f} ms recomputing",
        f"host      {size(totals.host_bytes)} in the pool, {size(totals.pinned_bytes)} pinned, "
        f"{size(totals.disk_bytes)} on disk",
    ]
    if totals.streamed_weight_bytes:
        lines.append(f"weights   {size(totals.streamed_weight_bytes)} streamed from the host")
    return lines

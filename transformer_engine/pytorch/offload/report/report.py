"""Reports what became of a pass's tensors, as a table, a dict, a picture or a warning."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ....common.sizes import format_bytes
from ..params.offloader import ParamOffloader
from ..plan.records import Action
from ..platform.notices import Notices, Topic
from ..platform.settings import SMALLEST_MOVED
from ..tensors.handle import Stay
from ..tensors.ledger import Kind
from ..tensors.log import PassLog, Role
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity, Span, TransferSpan, seconds_in, speed
from . import figures, table, timeline
from .figures import Memory, Row, Totals
from .summary import Summary

SCHEMA_VERSION = 1
_NOTHING = "Nothing to report: no forward pass with gradients has run with offloading on."


@dataclass(frozen=True, repr=False)
class OffloadReport:
    """Describes the latest step. ``print`` it for a summary, advice, and a table of tensors."""

    _device: str | None = None
    _rows: Sequence[Row] = ()
    _totals: Totals = field(default_factory=Totals)
    _warnings: Sequence[str] = ()
    _spans: Sequence[Span] = ()
    _shipments: Sequence[TransferSpan] = ()  # pickled reports have it under this name
    _other_holders: Sequence[str] = ()
    _visiting_bytes: int = 0
    _layers: Sequence[str] | None = None  # their names; None in a report from before there were any
    _memory: Memory | None = None  # under memory_budget, once the pass has had a backward
    _earlier_gradients_bytes: int = 0
    _left_alone: Sequence[str] = ()  # the systems that own some of the model's state
    _is_exact: bool | None = None  # None in a report from before tiles were tried
    _disk: tuple[int, int] | None = None  # a step's reads and writes, if they were counted
    _summary: Sequence[str] = ()
    _advice: Sequence[str] | None = None  # None in a report from before there was any
    _step_seconds: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as JSON-ready data. Tensor names may change between releases."""
        return {
            "schema_version": SCHEMA_VERSION,
            "device": self._device,
            **({} if self._layers is None else {"layers": list(self._layers)}),
            **asdict(self._totals),
            **dict(zip(("disk_read_bytes", "disk_written_bytes"), self._disk or ())),
            **({} if self._is_exact is None else {"exact": self._is_exact}),
            **({} if self._memory is None else {"memory": asdict(self._memory)}),
            **({"left_alone": list(self._left_alone)} if self._left_alone else {}),
            **({} if self._step_seconds is None else {"step_seconds": self._step_seconds}),
            **({} if self._advice is None else {"advice": list(self._advice)}),
            "tensors": [asdict(row) for row in self._rows],
            "warnings": list(self._warnings),
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the device's memory above the compute and transfer lanes.

        Returns the matplotlib figure, after saving it to ``path`` if that is given.
        """
        figure, axes = timeline.draw(self._spans, self._shipments)
        if self._memory is None:
            timeline.draw_saved(axes, self._spans, self._totals)
        else:
            timeline.draw_kinds(axes, self._spans, self._memory, self._earlier_gradients_bytes)
        if path is not None:
            figure.savefig(os.path.expanduser(path), dpi=110)
        return figure

    def __repr__(self) -> str:
        layers = [f"layers    {table.layers_text(self._layers)}"] if self._layers else []
        if self._device is None:
            return "\n".join([_NOTHING, *layers])
        details = table.detail_lines(
            self._totals, self._other_holders, self._visiting_bytes, self._memory
        )
        if self._disk is not None and any(self._disk):
            details.append(
                "disk      a step reads {} and writes {}".format(*map(format_bytes, self._disk))
            )
        details += [f"state     what {each} owns is left alone" for each in self._left_alone]
        if self._is_exact is False:
            details.append("exact     no: tiles may have changed the rounding")
        sections = [
            self._summary,
            table.bulleted("Advice:", self._advice or ()),
            table.bulleted("Warnings so far:", self._warnings),
            ["The latest forward and backward in detail:", *layers, *details],
            ["The tensors that the layers saved for backward:", *table.tensor_lines(self._rows)],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def make_report(
    log: PassLog,
    resources: DeviceResources,
    offloader: ParamOffloader | None,
    layers: Sequence[str],
    share: float,
    shared: Notices,
    is_exact: bool,
    summarise: Callable[[Sequence[Span]], Summary],
) -> OffloadReport:
    """Reads an audited log, which waits for the device. Its ``share`` is of the device's stores."""
    logs, stores = log.with_derived(), resources.stores
    rows = [row for part in logs for layer in part.layers for row in figures.rows_of(layer)]
    spans, transfers = log.trace.spans(), log.trace.transfers()
    copies = log.trace.transfers(over_the_link=True) or transfers
    by_action: Counter[str] = Counter()
    for row in rows:
        by_action[row.action] += 0 if row.role == Role.MUST_STAY.value else row.bytes
    # Which sources the replays hold depends on the plan, and what the layers saved does not.
    held = (each for part in logs for each in part.storages() if not each.is_saved)
    by_action[Action.RECOMPUTE.value] -= sum(each.nbytes for each in held if not each.is_duplicate)
    budgets = [part.budget_bytes for part in logs if part.budget_bytes is not None]
    totals = Totals(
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
        send_bytes_per_second=speed(copies, outbound=True),
        fetch_bytes_per_second=speed(copies, outbound=False),
        stall_seconds=seconds_in(spans, Activity.STALL),
        recompute_seconds=seconds_in(spans, Activity.REPLAY),
    )
    return OffloadReport(
        str(resources.device.where),
        rows,
        totals,
        shared.messages + resources.notices.messages,
        spans,
        transfers,
        sorted({holder for part in logs for holder in part.other_holders}),
        resources.ledger.peak_of(Kind.STREAMED_WEIGHT),
        layers,
        log.step,
        log.earlier_gradients_bytes,
        () if offloader is None else offloader.other_owners(),
        is_exact,
        (stores.meter.in_a_step.read, stores.meter.in_a_step.written),
        *summarise(spans),
    )


def warn_if_nothing_freed(
    log: PassLog, policys_reason: Callable[[], str | None], notices: Notices
) -> None:
    """Warns once, with a reason, if the pass freed no memory. ``log`` must have been audited."""
    if notices.was_given(Topic.NOTHING_FREED):
        return
    storages = log.storages()
    if any(saved.is_freed for saved in storages):
        return
    stays = {saved.stayed_because for saved in storages if saved.stayed_because}
    if Stay.DISK_FAILED in stays or log.other_holders:  # each has had its own warning
        return
    if any(saved.is_held or saved.action is not Action.KEEP for saved in storages):
        reason = "other code still holds the tensors that were to be offloaded"
    elif not storages:
        reason = f"no saved tensor reaches {format_bytes(SMALLEST_MOVED)}, and smaller ones stay"
    else:
        reason = policys_reason() or (
            f"each tensor has to stay ({'; '.join(sorted(stay.value for stay in stays))})"
            if stays
            else "the layers that are offloaded save nothing large. Raise num_layers"
        )
    notices.warn(Topic.NOTHING_FREED, f"Offloading is on but frees nothing: {reason}.")

"""What a pass kept, moved and recomputed, as a table and as a dict."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..params.offloader import ParamOffloader
from ..platform.notices import Notices
from ..tensors.ledger import Kind
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources
from ..tensors.trace import Span, TransferSpan
from . import figures, table, timeline
from .figures import Memory, Row, Totals

SCHEMA_VERSION = 1
_NOTHING = "Nothing to report: no forward pass with gradients has run with offloading on."


@dataclass(frozen=True, repr=False)
class OffloadReport:
    """One forward pass and its backward. ``print`` it for a table."""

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

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data. Tensor names may change between releases."""
        return {
            "schema_version": SCHEMA_VERSION,
            "device": self._device,
            **({} if self._layers is None else {"layers": list(self._layers)}),
            **asdict(self._totals),
            **({} if self._memory is None else {"memory": asdict(self._memory)}),
            **({"left_alone": list(self._left_alone)} if self._left_alone else {}),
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
        summary = table.summary_lines(
            self._totals, self._other_holders, self._visiting_bytes, self._memory
        )
        summary += [f"state     what {each} owns is left alone" for each in self._left_alone]
        return "\n".join([*table.tensor_lines(self._rows), "", *layers, *summary, *self._warnings])


def make_report(
    log: PassLog,
    resources: DeviceResources,
    offloader: ParamOffloader | None,
    layers: Sequence[str],
    share: float,
    shared: Notices,
) -> OffloadReport:
    """Reads an audited log, which waits for the device. Its ``share`` is of the device's stores."""
    rows = figures.rows_of(log)
    spans = log.trace.spans()
    transfers = log.trace.transfers()
    return OffloadReport(
        str(resources.device.where),
        rows,
        figures.totals_of(log, rows, (spans, transfers), resources, offloader, share),
        shared.messages + resources.notices.messages,
        spans,
        transfers,
        sorted({holder for each in log.with_derived() for holder in each.other_holders}),
        resources.ledger.peak_of(Kind.STREAMED_WEIGHT),
        layers,
        None if log.step is None else figures.memory_of(log.step, resources.ledger),
        0 if log.step is None else log.step.earlier_gradients_bytes,
        () if offloader is None else offloader.other_owners(),
    )

"""The picture of a step: resident memory, above what the device and the link were doing."""

from collections.abc import Sequence
from typing import Any

from ....common.sizes import GIB, MIB
from ..tensors.trace import Activity, Span, TransferSpan

_COLOURS = {
    Activity.FORWARD: "#0072b2",
    Activity.BACKWARD: "#56b4e9",
    Activity.REPLAY: "#e69f00",
    Activity.STALL: "#d55e00",
    Activity.SETUP: "#999999",
}
_LINK_COLOUR = "#009e73"


def draw(
    spans: Sequence[Span],
    transfers: Sequence[TransferSpan],
    saved_bytes: int,
    budget_bytes: int | None,
) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Drawing a report needs matplotlib: pip install matplotlib") from error
    if not spans:
        raise RuntimeError("There is nothing to draw yet. Run a training step with offloading on.")
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    memory, lanes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    _draw_memory(memory, spans, saved_bytes, budget_bytes)
    _draw_lanes(lanes, spans, transfers)
    for axes in (memory, lanes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_memory(axes: Any, spans: Sequence[Span], saved: int, budget: int | None) -> None:
    unit, name = (GIB, "GiB") if saved >= GIB else (MIB, "MiB")
    edges = [span.start * 1e3 for span in spans] + [spans[-1].end * 1e3]
    resident = [span.resident_bytes / unit for span in spans]
    axes.stairs(resident, edges, fill=True, color="#0072b2", alpha=0.45, label="on the device")
    axes.axhline(saved / unit, color="#555555", linestyle=":", label="peak without offloading")
    if budget is not None and budget <= saved:
        axes.axhline(budget / unit, color="#d55e00", linestyle="--", label="budget")
    axes.set(ylabel=f"saved tensors, {name}", ylim=(0, None))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def _draw_lanes(axes: Any, spans: Sequence[Span], transfers: Sequence[TransferSpan]) -> None:
    def bars(items: Sequence[Span] | Sequence[TransferSpan]) -> list[tuple[float, float]]:
        return [(item.start * 1e3, (item.end - item.start) * 1e3) for item in items]

    for activity, colour in _COLOURS.items():
        if chosen := [span for span in spans if span.activity is activity]:
            axes.broken_barh(bars(chosen), (1.6, 0.8), color=colour, label=activity.value, lw=0)
    for lane, outbound in ((1, True), (0, False)):
        chosen_transfers = [transfer for transfer in transfers if transfer.outbound == outbound]
        axes.broken_barh(bars(chosen_transfers), (lane - 0.4, 0.8), color=_LINK_COLOUR, lw=0)
    axes.set_yticks([0, 1, 2], ["fetch", "send", "compute"])
    axes.set(xlabel="ms")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False)

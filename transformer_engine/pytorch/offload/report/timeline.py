"""Draws a step: the device's memory over time, above its compute and its copies."""

from collections.abc import Iterable, Sequence
from typing import Any

from ....common.sizes import GIB, MIB
from ..tensors.trace import Activity, Span, TransferSpan
from .figures import Memory, Totals

_COLOURS = {
    Activity.FORWARD: "#0072b2",
    Activity.BACKWARD: "#56b4e9",
    Activity.REPLAY: "#e69f00",
    Activity.STALL: "#d55e00",
    Activity.SETUP: "#999999",
}
_KIND_COLOURS = {
    "other": "#cccccc",
    "weights": "#666666",
    "optimizer state": "#cc79a7",
    "gradients": "#009e73",
    "saved": "#0072b2",
    "working": "#56b4e9",
    "loss": "#e69f00",
}
_COPY_COLOUR = "#009e73"


def draw(spans: Sequence[Span], transfers: Sequence[TransferSpan]) -> tuple[Any, Any]:
    """Draws the compute and copy lanes. Returns the figure, and empty axes for the memory."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Drawing a report needs matplotlib: pip install matplotlib") from error
    if not spans:
        raise RuntimeError("There is nothing to draw yet. Run a training step with offloading on.")
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    memory, lanes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    for activity, colour in _COLOURS.items():
        if bars := _bars(span for span in spans if span.activity is activity):
            lanes.broken_barh(bars, (1.6, 0.8), color=colour, label=activity.value, lw=0)
    for lane, outbound in ((1, True), (0, False)):
        bars = _bars(transfer for transfer in transfers if transfer.outbound == outbound)
        lanes.broken_barh(bars, (lane - 0.4, 0.8), color=_COPY_COLOUR, lw=0)
    lanes.set_yticks([0, 1, 2], ["fetch", "send", "compute"])
    lanes.set(xlabel="ms")
    lanes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False)
    for axes in (memory, lanes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure, memory


def draw_saved(axes: Any, spans: Sequence[Span], totals: Totals) -> None:
    saved, budget = totals.saved_bytes, totals.budget_bytes
    unit, name = _unit(saved)
    resident = [span.resident_bytes / unit for span in spans]
    axes.stairs(
        resident, _edges(spans), fill=True, color="#0072b2", alpha=0.45, label="on the device"
    )
    axes.axhline(saved / unit, color="#555555", linestyle=":", label="peak without offloading")
    if budget is not None and budget <= saved:
        axes.axhline(budget / unit, color="#d55e00", linestyle="--", label="budget")
    axes.set(ylabel=f"saved tensors, {name}", ylim=(0, None))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def draw_kinds(axes: Any, spans: Sequence[Span], memory: Memory, earlier_gradients: int) -> None:
    """Draws memory by kind. Saved tensors are traced, and the other kinds are at their peaks."""
    layers = 1 + max(span.layer for span in spans)
    new_gradients = memory.gradients_bytes - earlier_gradients
    static = memory.other_bytes, memory.weights_bytes, memory.optimizer_bytes
    columns, done = [], 0.0  # the share of backward that has run
    for span in spans:
        if span.activity is Activity.BACKWARD:
            done = max(done, 1 - max(0, span.layer) / max(1, layers))
        is_loss = span.activity is Activity.ELSEWHERE and not done
        gradients = earlier_gradients + done * new_gradients
        working = (0, memory.loss_bytes) if is_loss else (memory.working_bytes, 0)
        columns.append((*static, gradients, span.resident_bytes, *working))  # as in _KIND_COLOURS
    highest = max(map(sum, columns))
    unit, name = _unit(highest)
    floor = [0.0] * len(spans)
    for (kind, colour), sizes in zip(_KIND_COLOURS.items(), zip(*columns)):
        top = [below + nbytes / unit for below, nbytes in zip(floor, sizes)]
        axes.stairs(top, _edges(spans), baseline=floor, fill=True, color=colour, label=kind, lw=0)
        floor = top
    if memory.budget_bytes <= 2 * highest:
        axes.axhline(memory.budget_bytes / unit, color="#d55e00", linestyle="--", label="budget")
    axes.set(ylabel=f"on the device, {name}", ylim=(0, None))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)


def _unit(nbytes: float) -> tuple[int, str]:
    return (GIB, "GiB") if nbytes >= GIB else (MIB, "MiB")


def _edges(spans: Sequence[Span]) -> list[float]:
    return [span.start * 1e3 for span in spans] + [spans[-1].end * 1e3]


def _bars(spans: Iterable[Span | TransferSpan]) -> list[tuple[float, float]]:
    return [(span.start * 1e3, (span.end - span.start) * 1e3) for span in spans]

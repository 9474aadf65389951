"""Formats a report as text: lists, a pass's figures, and a table of the saved tensors."""

from collections.abc import Sequence
from itertools import groupby

from ....common.sizes import format_bytes
from ..plan.records import Action
from .figures import Memory, Row, Totals


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def bulleted(heading: str, items: Sequence[str]) -> list[str]:
    return [heading, *(f"  - {item}" for item in items)] if items else []


def tensor_lines(rows: Sequence[Row]) -> list[str]:
    """Returns a line for each tensor name, with the layers that kept, moved or recomputed it."""
    tensors: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        tensors.setdefault((row.name, format_bytes(row.bytes)), []).append(row)
    lines = [["tensor", "each", "kept in layers", "offloaded", "recomputed", ""]]
    for (name, size), alike in tensors.items():
        fates = [_ranges([row.layer for row in alike if row.action == a.value]) for a in Action]
        notes = {row.note or row.role for row in alike} - {"activation", "recomputable"}
        lines.append([name, size, *fates, "; ".join(sorted(notes))])
    widths = [max(map(len, column)) for column in zip(*lines)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def layers_text(names: Sequence[str]) -> str:
    """Returns the layers' ``names`` in short, as in ``encoder.layers.0-11, head``."""
    texts = []
    split = [name.rpartition(".") for name in names]
    for (parent, is_numbered), group in groupby(split, lambda s: (s[0] + s[1], s[2].isdecimal())):
        own = [name for *_, name in group]
        endings = [_ranges([int(name) for name in own])] if is_numbered else own
        texts += [parent + ending or "the whole model" for ending in endings]
    return ", ".join(texts)


def _ranges(layers: Sequence[int]) -> str:
    consecutive = groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    runs = [[layer for _, layer in run] for _, run in consecutive]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "-"


def detail_lines(
    totals: Totals, other_holders: Sequence[str], visiting_bytes: int, memory: Memory | None
) -> list[str]:
    def rate(value: float | None) -> str:
        return "none" if value is None else f"{value / 1e9:.1f} GB/s"

    size = format_bytes
    remark = f", not counting what is kept by {' and '.join(other_holders)}" * bool(other_holders)
    if totals.budget_bytes is not None and memory is None:  # the user chose this budget
        limit = size(totals.budget_bytes)
        if (excess := totals.peak_resident_bytes - totals.budget_bytes) > 0:
            remark = f", {size(excess)} over the budget of {limit}{remark}"
        else:  # "within" is true only if no other holder hides bytes
            remark = f" against a budget of {limit}{remark}" if remark else f", within {limit}"
    lines = [
        f"saved     {size(totals.saved_bytes)} of activations: {size(totals.kept_bytes)} kept, "
        f"{size(totals.offloaded_bytes)} offloaded, {size(totals.recomputed_bytes)} recomputed",
        f"device    {size(totals.freed_bytes)} of them freed; at most "
        f"{size(totals.peak_resident_bytes)} there at once{remark}",
        f"copies    {rate(totals.send_bytes_per_second)} off the device, "
        f"{rate(totals.fetch_bytes_per_second)} back",
        f"time      {duration(totals.stall_seconds)} waiting for copies, "
        f"{duration(totals.recompute_seconds)} recomputing",
        f"host      {size(totals.pinned_bytes)} of pinned RAM ({size(totals.host_bytes)} for "
        f"activations and gradients), {size(totals.disk_bytes)} of temporary files",
    ]
    if totals.streamed_weight_bytes:
        lines.append(
            f"weights   {size(totals.streamed_weight_bytes)} offloaded, at most "
            f"{size(visiting_bytes)} on the device"
        )
    if memory is None:
        return lines
    if memory.streamed_gradients_bytes + memory.streamed_optimizer_bytes:
        lines.append(
            f"state     {size(memory.streamed_gradients_bytes)} of gradients and "
            f"{size(memory.streamed_optimizer_bytes)} of optimizer state offloaded"
        )
    tiled = ["the layers"] * memory.tiles_layers + ["the loss"] * memory.tiles_loss
    return [
        *lines,
        f"step      a budget of {size(memory.budget_bytes)} on the device; in tiles: "
        f"{' and '.join(tiled) or 'nothing'}",
        f"  lasting {size(memory.weights_bytes)} weights, {size(memory.gradients_bytes)} "
        f"gradients, {size(memory.optimizer_bytes)} optimizer state, "
        f"{size(memory.other_bytes)} other",
        f"  at most {size(memory.saved_bytes)} saved activations, "
        f"{size(memory.working_bytes)} working memory in a layer, "
        f"{size(memory.loss_bytes)} loss and logits",
    ]

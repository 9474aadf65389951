"""The result of an estimate, as figures and in words."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....common.sizes import format_bytes
from ..plan.placement import ByKind
from .jobs import Change, Estimator, StepBatch
from .prediction import Machine, Needs, Prediction

_LIMITS = {  # by the fields of StepTime
    "computing": "computing",
    "recomputing": "recomputing",
    "link": "waiting for PCIe",
    "disk": "waiting for the disk",
}
_KINDS = "gradients", "activations", "trained weights", "optimizer state", "frozen weights"
_SLIGHT = 0.005  # of a step
_SHORT_LAYER_SECONDS = 0.01  # forward and backward, for which Python's own time shows
_WIDTH, _INDENT = 100, 10
_TRUST = (
    "These are the training planner's figures for AdamW, within about 10% of a simulated GPU's. "
    "Real GPUs took up to 20% longer on jobs that fit. Offloading has not been timed on one."
)
_HOST_BOUND = " These layers are so short that Python's time, which is left out, may be the limit."


@dataclass(frozen=True)
class OffloadEstimate:
    """Whether a job fits a machine, and what a step costs there. Print it to read it in words.

    If the job does not fit, the figures of a step are None, and ``longest_tokens`` is set.
    """

    fits: bool
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    limited_by: str | None = None  # computing, recomputing, link or disk: whichever takes longest
    device_bytes: int | None = None  # the most that is allocated on the GPU
    host_bytes: int | None = None  # of pinned RAM
    disk_bytes: int | None = None  # of offload files
    disk_read_bytes: int | None = None  # in a step
    disk_written_bytes: int | None = None  # likewise
    longest_tokens: int | None = None  # in a sequence, or 0 if no length fits
    advice: tuple[str, ...] = ()
    _text: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self._text

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return fields | {"advice": list(self.advice)}


def answer(estimator: Estimator, batch: StepBatch) -> OffloadEstimate:
    planning, machine = estimator.plan(batch), estimator.machine
    if not (needs := planning.needs()).are_met:
        return _refusal(needs, machine, batch, estimator.longest(batch))
    step = planning.predict()
    seconds, advice = sum(step.time), _advice(estimator.changes(batch, step))
    is_short = step.time.computing < _SHORT_LAYER_SECONDS * batch.microbatches * step.layers
    lines = [
        *_memory_lines(step, machine),
        ("Speed", _speed_text(step, batch)),
        (
            "Faster",
            " ".join(advice) or "More RAM gains under 5%, and so does twice or half the batch.",
        ),
        ("Trust", _TRUST + _HOST_BOUND * is_short),
    ]
    return OffloadEstimate(
        fits=True,
        step_seconds=seconds,
        tokens_per_second=batch.total_tokens / seconds,
        limited_by=step.time._fields[step.time.index(max(step.time))],
        device_bytes=int(step.device_bytes),
        host_bytes=int(step.host_bytes),
        disk_bytes=int(step.disk_bytes),
        disk_read_bytes=int(step.disk_read_bytes),
        disk_written_bytes=int(step.disk_written_bytes),
        advice=advice,
        _text=_laid_out(f"It fits: {batch}, on {machine.gpu.name}.", lines),
    )


def _refusal(needs: Needs, machine: Machine, batch: StepBatch, longest: int) -> OffloadEstimate:
    lines, advice = [], []
    if longest:
        advice.append(
            f"The longest that fits is about {longest:,} tokens, in a batch of {batch.rows}."
        )
    else:
        advice.append("No length fits. Try adapters, 4-bit weights or a smaller model.")
    if longest and batch.rows > 1:
        advice.append("A batch of 1, with more microbatches, leaves room for longer sequences.")
    if needs.device > needs.usable:
        text = f"With all else offloaded, a layer needs {format_bytes(needs.device)}."
        lines.append(("GPU", f"{text} Less a margin, there is {format_bytes(needs.usable)}."))
    if needs.elsewhere > needs.room:
        there = f"{format_bytes(machine.ram)} of RAM and {format_bytes(machine.disk)} of disk"
        lines.append(("RAM", f"{format_bytes(needs.elsewhere)} has to leave the GPU, for {there}."))
    if needs.device <= needs.usable:
        advice.append(f"It lacks {format_bytes(needs.elsewhere - needs.room)} of RAM or disk.")
    lines += [("To fit", " ".join(advice)), ("Trust", _TRUST)]
    text = _laid_out(f"It does not fit: {batch}, on {machine.gpu.name}.", lines)
    return OffloadEstimate(False, longest_tokens=longest, advice=tuple(advice), _text=text)


def _advice(changes: Sequence[Change]) -> tuple[str, ...]:
    return tuple(f"{change.gain:+.0%} with {change.what}." for change in changes[:2])


def _memory_lines(step: Prediction, machine: Machine) -> Iterator[tuple[str, str]]:
    yield "GPU", f"{format_bytes(step.device_bytes)} of {format_bytes(machine.gpu.memory)}"
    if not (step.host_bytes or any(step.on_disk)):
        yield "RAM", "Nothing is offloaded."
        return
    budget = f"{format_bytes(step.host_bytes)} of a host budget of {format_bytes(machine.ram)}"
    in_turns = ". Gradients and activations take turns in it." * (
        sum(step.in_ram) > (1 + _SLIGHT) * step.host_bytes
    )
    yield "RAM", budget + f", for {_listed(step.in_ram)}{in_turns}" * any(step.in_ram)
    if any(step.on_disk):
        read, written = map(format_bytes, (step.disk_read_bytes, step.disk_written_bytes))
        text = f"{_listed(step.on_disk)}. A step reads {read} and writes "
        a_day = step.disk_written_bytes / sum(step.time) * 24 * 3600 / 1e12
        text += f"{written}, which is {a_day:.1f} TB of wear a day." if a_day else "nothing."
        space = f"It needs {format_bytes(step.disk_bytes)} free."
        yield "Disk", f"{text} {space if step.disk_bytes else 'They are read from the checkpoint.'}"


def _listed(sizes: ByKind) -> str:
    largest_first = sorted(zip(sizes, _KINDS), reverse=True)
    return ", ".join(
        f"{format_bytes(nbytes)} of {kind}" for nbytes, kind in largest_first if nbytes
    )


def _speed_text(step: Prediction, batch: StepBatch) -> str:
    seconds = sum(step.time)
    parts = sorted(zip(step.time, step.time._fields), reverse=True)
    shares = [
        f"{part / seconds:.0%} {_LIMITS[name]}" for part, name in parts if part > _SLIGHT * seconds
    ]
    rate = f"{batch.total_tokens / seconds:,.0f} tokens/s, or {float(f'{seconds:.3g}'):,g} s a step"
    return f"{rate}: {', '.join(shares)}"


def _laid_out(title: str, lines: Sequence[tuple[str, str]]) -> str:
    filled = (
        textwrap.fill(
            text, _WIDTH, initial_indent=f"{label:<{_INDENT}}", subsequent_indent=" " * _INDENT
        )
        for label, text in lines
    )
    return "\n".join([title, *filled])

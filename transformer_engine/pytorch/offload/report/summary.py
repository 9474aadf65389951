"""Sums a job up: what is where, what a step costs, and what would help."""

from collections.abc import Sequence
from typing import NamedTuple

from ....common import system
from ....common.sizes import format_bytes
from ..policy.base import Policy
from ..policy.budget import Budget
from ..policy.fitting import Fitting
from ..policy.step_clock import TimedStep
from ..stores.disk_meter import Traffic
from ..tensors.log import PassLog
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity, Span, seconds_in
from .advice import JobFacts, advise
from .table import duration
from .whereabouts import Whereabouts, listed

_SHOWN = 0.005  # the least share that does not round to 0%
_UNSETTLED = "This is one of the first steps, which measure the model. Later ones are faster."


class Summary(NamedTuple):
    """The top of a report."""

    lines: tuple[str, ...]
    advice: tuple[str, ...]
    step_seconds: float | None  # once a whole step has been timed


def one_line(where: Whereabouts, step: TimedStep, seconds: float, disk: Traffic) -> str:
    """Returns what is said once the plan has settled."""
    costs = [_speed(step, seconds)]
    if (share := where.recomputed / max(1, where.recomputed + sum(where.activations))) >= _SHOWN:
        costs.append(f"recomputes {share:.0%} of the activations")
    return f"{where.sentence()} A step {listed(costs + _traffic(disk))}."


def summarise(
    where: Whereabouts,
    log: PassLog,
    resources: DeviceResources,
    policy: Policy,
    spans: Sequence[Span],
) -> Summary:
    """Takes a pass with its ``spans``, and waits for the latest step's marks."""
    fitting = policy.fitting if isinstance(policy, Budget) else None
    step = None if fitting is None else fitting.clock.latest
    disk = resources.stores.meter.in_a_step
    seconds = in_a_pass = spans[-1].end if spans else 0.0
    stepping = 0.0
    if step is None:
        first = f"The latest forward and backward pass takes {duration(seconds)}."
    else:
        seconds = resources.device.seconds(step.began, step.ended)
        stepping = resources.device.seconds(step.backward_ended, step.ended) / max(seconds, 1e-9)
        first = f"A step {listed([_speed(step, seconds), *_traffic(disk)])}."
    waiting, recomputing = (
        (1 - stepping) * seconds_in(spans, activity) / max(in_a_pass, 1e-9)
        for activity in (Activity.STALL, Activity.REPLAY)
    )
    has_measured = isinstance(policy, Budget) and log.budget_bytes is None
    job = JobFacts(
        where,
        waiting,
        recomputing,
        stepping,
        microbatches=1 if step is None else step.microbatches,
        is_settled=not has_measured and (step is None or step.is_settled),
        disk_written=disk.written,
        unused_ram=_unused_ram(resources),
        may_recompute=policy.recompute or not isinstance(policy, Budget),
        loosening=policy.loosening,
        has_warnings=bool(resources.notices.messages),
    )
    job = job if fitting is None else _with_the_plan(job, fitting, log, resources)
    lines = [first, *_shares(job), *_tiles(log), *[_UNSETTLED] * (not job.is_settled)]
    lines += [*[""] * bool(job.where.kinds), *job.where.table()]
    return Summary(tuple(lines), tuple(advise(job)), None if step is None else seconds)


def _with_the_plan(
    job: JobFacts, fitting: Fitting, log: PassLog, resources: DeviceResources
) -> JobFacts:
    in_tiles = log.step is not None and log.step.tiles_layers
    unused = 1 - fitting.limit / resources.device.capacity() if job.where.has_gpu else 0
    return job._replace(
        is_settled=job.is_settled or fitting.plan.keeps_everything,
        is_one_sequence=fitting.input.is_one_sequence,
        in_tiles=in_tiles,
        has_exact_sums=in_tiles and fitting.is_exact and fitting.trains_large_weights,
        unused_device=max(0, unused),
    )


def _unused_ram(resources: DeviceResources) -> int:
    is_named = resources.settings.host_budget not in (None, system.AUTO_HOST_BUDGET)
    return system.pinnable_bytes() if is_named and resources.stores.uses_ram else 0


def _speed(step: TimedStep, seconds: float) -> str:
    details = [f"{step.microbatches} microbatches"] * (step.microbatches > 1)
    details += [f"{step.tokens / seconds:,.0f} tokens/s"] if step.tokens and seconds > 0 else []
    return f"takes {duration(seconds)}" + f" ({', '.join(details)})" * bool(details)


def _traffic(disk: Traffic) -> list[str]:
    parts = [f"reads {format_bytes(disk.read)} from the disk"] * bool(disk.read)
    target = "it" if disk.read else "the disk"
    return parts + [f"writes {format_bytes(disk.written)} to {target}"] * bool(disk.written)


def _shares(job: JobFacts) -> list[str]:
    shares = {
        "waiting for copies": job.waiting,
        "recomputing activations": job.recomputing,
        "in the optimizer": job.stepping,
    }
    parts = [f"{share:.0%} {what}" for what, share in shares.items() if share >= _SHOWN]
    return [f"It spends {listed(parts)}."] * bool(parts)


def _tiles(log: PassLog) -> list[str]:
    step = log.step
    if step is None or not (step.tiles_layers or step.tiles_loss):
        return []
    parts = ["the layers"] * step.tiles_layers + ["the loss"] * step.tiles_loss
    verb = "run" if step.tiles_layers else "runs"
    return [f"To fit, {listed(parts)} {verb} in tiles: a part of the tokens at a time."]

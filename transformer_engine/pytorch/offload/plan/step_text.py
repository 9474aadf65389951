"""Puts a step plan into words, for the log."""

import math

from ....common.sizes import format_bytes
from .step_records import MemoryEstimate, StepPlan, StepProfile


def describe(name: str, memory: MemoryEstimate, profile: StepProfile, plan: StepPlan) -> str:
    """Returns a plan for the log, with the terms that led to it."""
    frozen, trained, gradients, state, _, outside, idle_outside = plan.placement
    terms = [f"{term} {size_text(getattr(memory, term))}" for term in memory._fields[:-1]]
    terms[0] += f" (set by {memory.set_by})"
    on_disk = [f"{kind} {size_text(n)}" for kind, n in plan.on_disk._asdict().items() if n]
    how = "run in tiles" if plan.tiles_layers else "run whole"
    return (
        f"Step plan for {name}, for an input of {size_text(profile.input_bytes)}: the layers {how}"
        f"{', and nothing is offloaded or recomputed' * plan.keeps_everything}.\n"
        f"  available {size_text(memory.available)} = {' - '.join(terms)}\n"
        f"  without tiles: layer_peak {size_text(profile.layer_peak)} ({profile.source}), "
        f"saved {size_text(profile.saved)}, loss {size_text(profile.loss)}\n"
        f"  reason: {plan.reason}\n"
        f"  offloaded: frozen weights in {len(frozen)} layers, trained weights in {len(trained)} "
        f"layers, gradients in {len(gradients)} layers, and {size_text(state)} of optimizer state, "
        f"{'with the rest of the forward-only models, ' * idle_outside}"
        f"{'with what is outside the layers, ' * outside}"
        f"which makes {size_text(plan.available)} available\n"
        f"  on the disk: {', '.join(on_disk) or 'nothing'}"
    )


def describe_loss(plan: StepPlan, tiles: bool, loss: float, saved: float) -> str:
    need, have = f"{size_text(loss)} beside {size_text(saved)}", size_text(plan.tile_budget)
    why = f"it needs {need} of saved tensors, and {have} is available"
    why = "the layers do" if plan.tiles_layers else why
    return f"The loss runs {'in tiles' if tiles else 'whole'}, because {why}."


def size_text(nbytes: float) -> str:
    """Returns a size for the log, where it may be negative or unbounded."""
    if math.isinf(nbytes):
        return "more than there is"
    return "-" * (nbytes < 0) + format_bytes(abs(int(nbytes)))

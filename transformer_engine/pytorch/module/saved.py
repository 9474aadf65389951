"""Defines the table in which a fused module says what each tensor of its backward *is*.

Where each tensor goes is for the offload engine to decide.
"""

import functools
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import cpu_offload
from .._torch import autograd_state
from ..compute.linear import LinearOp
from ..cpu_offload import RecomputeCandidate, Role
from ..quantization.casts import Operand

Value = Tensor | Operand | None


class Declaration(NamedTuple):
    value: Any
    role: Role
    saved: bool  # if not, it is listed only as a source or a result of a replay
    replay: "ReplaySpec | None"


class ReplaySpec(NamedTuple):
    function: Callable[..., Value]
    sources: tuple[str, ...]
    fused_share: float | None


# A layer makes dozens of declarations in each call. Looking up an enum's member is slow, and so is
# a NamedTuple's own constructor.
_MAY_OFFLOAD, _RECOMPUTABLE = Role.MAY_OFFLOAD, Role.RECOMPUTABLE
_WEIGHT, _MUST_STAY = Role.WEIGHT, Role.MUST_STAY
_new = tuple.__new__


def may_offload(value: Value, *, saved: bool = True) -> Declaration:
    """Declares an activation, which may be kept or moved to the host."""
    return _new(Declaration, (value, _MAY_OFFLOAD, saved, None))


def recomputable(
    value: Value,
    replay: Callable[..., Value],
    *sources: str,
    saved: bool = True,
    fused_share: float | None = None,
) -> Declaration:
    """Declares an activation that may also be dropped, since ``replay(*sources)`` gives it again.

    With a ``fused_share``, backward can replay it itself for that share of the cost, and is
    handed ``DROPPED`` when it has to.
    """
    how = _new(ReplaySpec, (replay, sources, fused_share))
    return _new(Declaration, (value, _RECOMPUTABLE, saved, how))


def gemm_output(value: Tensor, op: LinearOp, *sources: str, saved: bool = True) -> Declaration:
    """Declares a GEMM's output, which is recomputable unless that needs a collective.

    Each rank plans alone, so the ranks could not match such collectives.
    """
    if op.layout.communicates_in_forward:
        return may_offload(value, saved=saved)
    return recomputable(value, op.forward, *sources, saved=saved)


def weight(value: Value, *, saved: bool = True) -> Declaration:
    """Declares a parameter or a cast of one, which moves only with ``offload_weights``."""
    return _new(Declaration, (value, _WEIGHT, saved, None))


def must_stay(parameters: Sequence[Tensor]) -> Declaration:
    """Declares Parameter objects, with the ``main_grad`` that wgrad fusion writes to.

    The op holds them. Through ``save_for_backward`` they would come back as plain tensors, without
    that attribute.
    """
    return _new(Declaration, (parameters, _MUST_STAY, False, None))


class _Marker(Enum):
    DROPPED = auto()


DROPPED = _Marker.DROPPED


def save(ctx: Any, scope: str, **table: Declaration) -> None:
    """Saves the table's tensors for backward, and tells the engine. ``x`` names the input."""
    if not autograd_state.is_recording(ctx):
        return
    x = table["x"].value
    recorder = cpu_offload.current_recorder(x.data if type(x) is Operand else x)
    if recorder is not None:
        _declare(recorder, scope, table)
    # The list never depends on the plan: a checkpoint's second run has to save the same one.
    tensors: list[Tensor | None] = []
    forms = ctx.saved_forms = []
    for name, (value, _, is_saved, _) in table.items():
        if not is_saved or value is None:
            continue
        if type(value) is Operand:
            own = value.tensors()
            tensors += own
            forms.append((name, len(own)))
        else:
            tensors.append(value)
            forms.append((name, 0))
    ctx.saved_names = tuple(table)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> Callable[[str], Any]:
    """Returns ``take(name)``, which hands each tensor over once, so it dies after its last use."""
    tensors = autograd_state.take_saved_tensors(ctx)
    values: dict[str, Any] = dict.fromkeys(ctx.saved_names)
    at = 0
    for name, form in ctx.saved_forms:
        values[name] = _unflatten(form, tensors, at) if form else tensors[at]
        at += form or 1
    return values.pop


def replayable(name: str, function: Callable[..., Any], *sources: Tensor | None) -> Any:
    """Calls a pure function, and lets the planner recompute its results as one step.

    That spares the layer from having its operators observed. The function must give the same bits
    with gradients and autocast off, as copies and elementwise arithmetic do.
    """
    return cpu_offload.described_by_its_module(_call_and_offer, name, function, sources)


def _call_and_offer(
    name: str, function: Callable[..., Any], sources: Sequence[Tensor | None]
) -> Any:
    results = function(*sources)
    recorder = cpu_offload.current_recorder(sources[0]) if torch.is_grad_enabled() else None
    if recorder is not None:
        listed = _listed(results)
        recorder.suggest(name, listed)
        if own_name := recorder.name_candidate(name):
            offer = RecomputeCandidate(
                own_name, lambda *again: _listed(function(*again)), sources, listed
            )
            recorder.take_candidate(offer)
    return results


def _listed(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _declare(
    recorder: cpu_offload.LayerRecorder, scope: str, table: dict[str, Declaration]
) -> None:
    for key, (value, role, _, replay) in table.items():
        if value is None:
            continue
        name = f"{scope}.{key}"
        if role is _MUST_STAY:
            recorder.declare_parameters(name, value)
            continue
        tensors = value.matrices() if type(value) is Operand else (value,)
        for tensor in tensors:
            recorder.declare(name, tensor, role)
        if replay is not None and (own_name := recorder.name_candidate(name)):
            recorder.take_candidate(_offer(own_name, replay, tensors, table))


def _offer(
    name: str, replay: ReplaySpec, results: Sequence[Tensor], table: dict[str, Declaration]
) -> RecomputeCandidate:
    sources: list[Tensor | None] = []
    private: list[int] = []
    forms = []
    parameters = [p for each in table.values() if each.role is _MUST_STAY for p in each.value]
    for source in replay.sources:
        value, role = table[source][:2]
        own = value.tensors() if type(value) is Operand else (value,)
        forms.append(len(own) if type(value) is Operand else 0)
        places = range(len(sources), len(sources) + len(own))
        sources += own
        if _is_own_cast(value, parameters) if role is _WEIGHT else source != "x":
            private += places
    function = functools.partial(_on_flat_tensors, replay.function, forms)
    return RecomputeCandidate(name, function, sources, results, replay.fused_share, private)


def _is_own_cast(value: Value, parameters: Sequence[Tensor]) -> bool:
    """Returns whether the module made this operand from its parameters.

    If so, no write can reach it.
    """
    return isinstance(value, Operand) and all(
        type(parameter) is nn.Parameter and parameter.dtype != value.data.dtype
        for parameter in parameters
    )


def _on_flat_tensors(
    replay: Callable[..., Any], forms: Sequence[int], *flat: Tensor | None
) -> Sequence[Tensor]:
    values, at = [], 0
    for form in forms:
        values.append(_unflatten(form, flat, at) if form else flat[at])
        at += form or 1
    result = replay(*values)
    return [result] if isinstance(result, Tensor) else result.matrices()


def _unflatten(form: int, tensors: Sequence[Any], at: int) -> Operand | _Marker:
    """Rebuilds the operand that was saved from ``tensors[at]`` on, or returns ``DROPPED``.

    A value's *form* is how many tensors it is saved as if it is an operand, and otherwise 0.
    """
    first = tensors[at]
    if not first.numel() and cpu_offload.is_left_to_backward(first):
        return DROPPED
    return Operand(first) if form == 1 else Operand.from_tensors(tensors[at : at + form])

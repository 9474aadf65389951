"""The table in which a fused module says what each tensor of its backward *is*.

Where each tensor goes is for the offload engine to decide.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import cpu_offload, torch_internals
from ..compute.linear import LinearOp
from ..cpu_offload import Offer, Role
from ..quantization.casts import Operand

Value = Tensor | Operand | None


class Declaration(NamedTuple):
    value: Any
    role: Role
    saved: bool = True  # if not, it is listed only as a source or a result of a replay
    replay: Callable[..., Value] | None = None
    sources: tuple[str, ...] = ()
    fused_share: float | None = None
    is_dense_gemm: bool = False


def may_offload(value: Value, *, saved: bool = True) -> Declaration:
    """An activation: it may be kept or moved to the host."""
    return Declaration(value, Role.MAY_OFFLOAD, saved)


def recomputable(
    value: Value,
    replay: Callable[..., Value] | None,
    *sources: str,
    saved: bool = True,
    fused_share: float | None = None,
) -> Declaration:
    """An activation that may also be dropped, since ``replay(*sources)`` gives it again.

    With a ``fused_share``, backward can replay it itself for that share of the cost, and is
    handed ``DROPPED`` when it has to.
    """
    role = Role.MAY_OFFLOAD if replay is None else Role.RECOMPUTABLE
    return Declaration(value, role, saved, replay, sources, fused_share)


def gemm_output(
    value: Tensor, op: LinearOp, *sources: str, saved: bool = True, dense: bool = False
) -> Declaration:
    """Recomputable unless that needs a collective, which ranks planning alone could not match.

    With a ``dense`` input, such as a norm's output, any row would show a change to the weight.
    """
    replay = None if op.layout.communicates_in_forward else op.forward
    return recomputable(value, replay, *sources, saved=saved)._replace(is_dense_gemm=dense)


def weight(value: Value, *, saved: bool = True) -> Declaration:
    """A parameter or a cast of one: it moves only with ``offload_weights``."""
    return Declaration(value, Role.WEIGHT, saved)


def must_stay(parameters: Sequence[Tensor]) -> Declaration:
    """Parameter objects, with the ``main_grad`` that wgrad fusion writes to. The op holds them.

    Through ``save_for_backward`` they would come back as plain tensors, without that attribute.
    """
    return Declaration(parameters, Role.MUST_STAY, saved=False)


class _Marker(Enum):
    DROPPED = auto()


DROPPED = _Marker.DROPPED


def save(ctx: Any, scope: str, **table: Declaration) -> None:
    """Saves the table's tensors for backward, and tells the engine. ``x`` names the input."""
    if not torch_internals.is_recording(ctx):
        return
    recorder = cpu_offload.current_recorder(_flatten(table["x"].value)[0])
    if recorder is not None:
        for name, declared in table.items():
            _declare(recorder, f"{scope}.{name}", declared, table)
    # The list never depends on the plan: a checkpoint's second run has to save the same one.
    values = {name: declared.value if declared.saved else None for name, declared in table.items()}
    ctx.saved_forms = {name: _form(value) for name, value in values.items()}
    ctx.save_for_backward(*(tensor for value in values.values() for tensor in _flatten(value)))


def restore(ctx: Any) -> Callable[[str], Any]:
    """Returns ``take(name)``, which hands each tensor over once, so it dies after its last use."""
    tensors = iter(torch_internals.take_saved_tensors(ctx))
    return {name: _unflatten(form, tensors) for name, form in ctx.saved_forms.items()}.pop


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
        recorder.offer(
            Offer(name, lambda *again: _listed(function(*again)), sources, _listed(results))
        )
    return results


def _listed(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _declare(
    recorder: cpu_offload.LayerRecorder,
    name: str,
    declared: Declaration,
    table: dict[str, Declaration],
) -> None:
    if declared.role is Role.MUST_STAY:
        recorder.declare_parameters(name, declared.value)
        return
    if declared.value is None:
        return
    value = declared.value
    tensors = [value] if isinstance(value, Tensor) else value.matrices()
    for tensor in tensors:
        recorder.declare(name, tensor, declared.role)
    if declared.replay is not None:
        recorder.offer(_offer(name, declared.replay, tensors, declared, table))


def _offer(
    name: str,
    replay: Callable[..., Any],
    results: Sequence[Tensor],
    declared: Declaration,
    table: dict[str, Declaration],
) -> Offer:
    sources: list[Tensor | None] = []
    private: list[int] = []
    weights: list[int] = []
    for source in declared.sources:
        value, role = table[source][:2]
        places = range(len(sources), len(sources) + len(_flatten(value)))
        sources += _flatten(value)
        if role is Role.WEIGHT and not _is_own_cast(value, table):
            weights += places
        elif source != "x":
            private += places
    function = _on_flat_tensors(replay, [_form(table[each].value) for each in declared.sources])
    in_every_row = weights if declared.is_dense_gemm else ()
    return Offer(name, function, sources, results, declared.fused_share, private, in_every_row)


def _is_own_cast(value: Value, table: dict[str, Declaration]) -> bool:
    """Whether the module made this operand from its parameters, so that no write can reach it."""
    parameters = [p for each in table.values() if each.role is Role.MUST_STAY for p in each.value]
    return isinstance(value, Operand) and all(
        type(parameter) is nn.Parameter and parameter.dtype != value.data.dtype
        for parameter in parameters
    )


def _on_flat_tensors(
    replay: Callable[..., Any], forms: Sequence[int]
) -> Callable[..., Sequence[Tensor]]:
    def run(*flat: Tensor | None) -> Sequence[Tensor]:
        tensors = iter(flat)
        result = replay(*(_unflatten(form, tensors) for form in forms))
        return [result] if isinstance(result, Tensor) else result.matrices()

    return run


def _form(value: Value) -> int:
    """How many tensors an operand is saved as, or 0 for anything else."""
    return len(value.tensors()) if isinstance(value, Operand) else 0


def _flatten(value: Value) -> list[Tensor | None]:
    return value.tensors() if isinstance(value, Operand) else [value]


def _unflatten(form: int, tensors: Iterator[Any]) -> Value | _Marker:
    if form == 0:
        return next(tensors)
    own = list(islice(tensors, form))
    return DROPPED if cpu_offload.is_left_to_backward(own[0]) else Operand.from_tensors(own)

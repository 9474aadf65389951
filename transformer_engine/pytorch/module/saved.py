"""The table in which a fused module says what each tensor of its backward *is*.

Where each tensor goes is for the offload engine to decide.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import cpu_offload, torch_internals
from ..compute.linear import LinearOp
from ..cpu_offload import Role
from ..quantization.casts import Operand

Value = Tensor | Operand | None


class Entry(NamedTuple):
    value: Any
    role: Role
    saved: bool = True  # if not, it is listed only as a source or a result of a replay
    replay: Callable[..., Value] | None = None
    sources: tuple[str, ...] = ()
    fused_share: float | None = None


def may_offload(value: Value, *, saved: bool = True) -> Entry:
    """An activation: it may be kept or moved to the host."""
    return Entry(value, Role.MAY_OFFLOAD, saved)


def recomputable(
    value: Value,
    replay: Callable[..., Value] | None,
    *sources: str,
    saved: bool = True,
    fused_share: float | None = None,
) -> Entry:
    """An activation that may also be dropped, since ``replay(*sources)`` gives it again.

    With a ``fused_share``, backward can replay it itself for that share of the cost, and is
    handed ``DROPPED`` when it has to.
    """
    role = Role.MAY_OFFLOAD if replay is None else Role.RECOMPUTABLE
    return Entry(value, role, saved, replay, sources, fused_share)


def gemm_output(value: Tensor, op: LinearOp, *sources: str, saved: bool = True) -> Entry:
    """Recomputable unless that needs a collective, which ranks planning alone could not match."""
    replay = None if op.layout.communicates_in_forward else op.forward
    return recomputable(value, replay, *sources, saved=saved)


def weight(value: Value, *, saved: bool = True) -> Entry:
    """A parameter or a cast of one: it moves only with ``offload_weights``."""
    return Entry(value, Role.WEIGHT, saved)


def must_stay(parameters: Sequence[Tensor]) -> Entry:
    """Parameter objects, with the ``main_grad`` that wgrad fusion writes to. The op holds them.

    Through ``save_for_backward`` they would come back as plain tensors, without that attribute.
    """
    return Entry(parameters, Role.MUST_STAY, saved=False)


DROPPED = Operand(torch.empty(0, device="cpu"))


def save(ctx: Any, scope: str, **table: Entry) -> None:
    """Saves the table's tensors for backward, and tells the engine. ``x`` names the input."""
    if not torch_internals.is_recording(ctx):
        return
    layer = cpu_offload.current_layer(_flatten(table["x"].value)[0])
    if layer is not None:
        for name, entry in table.items():
            _declare(layer, f"{scope}.{name}", entry, table)
    # The list never depends on the plan: a checkpoint's second run has to save the same one.
    values = {name: entry.value if entry.saved else None for name, entry in table.items()}
    ctx.saved_forms = {name: _form(value) for name, value in values.items()}
    ctx.save_for_backward(*(tensor for value in values.values() for tensor in _flatten(value)))


def restore(ctx: Any) -> Callable[[str], Any]:
    """Returns ``take(name)``, which hands each tensor over once, so it dies after its last use."""
    tensors = iter(torch_internals.take_saved_tensors(ctx))
    return {name: _unflatten(form, tensors) for name, form in ctx.saved_forms.items()}.pop


def replayable(name: str, function: Callable[..., Any], *sources: Tensor | None) -> Any:
    """Calls a pure function of ordinary operators, and lets the planner recompute its results."""
    results = function(*sources)
    layer = cpu_offload.current_layer(sources[0]) if torch.is_grad_enabled() else None
    if layer is not None:
        layer.offer(name, lambda *again: _listed(function(*again)), sources, _listed(results))
    return results


def _listed(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _declare(layer: cpu_offload.Layer, name: str, entry: Entry, table: dict[str, Entry]) -> None:
    if entry.role is Role.MUST_STAY:
        layer.declare_parameters(name, entry.value)
        return
    if entry.value is None:
        return
    value = entry.value
    tensors = [value] if isinstance(value, Tensor) else value.parts or [value.data]
    for tensor in tensors:
        layer.declare(name, tensor, entry.role)
    if entry.replay is not None:
        sources = [table[source].value for source in entry.sources]
        replay = _on_flat_tensors(entry.replay, [_form(value) for value in sources])
        flat = [tensor for value in sources for tensor in _flatten(value)]
        layer.offer(name, replay, flat, tensors, entry.fused_share)


def _on_flat_tensors(
    replay: Callable[..., Any], forms: Sequence[int]
) -> Callable[..., list[Tensor]]:
    def run(*flat: Tensor | None) -> list[Tensor]:
        tensors = iter(flat)
        result = replay(*(_unflatten(form, tensors) for form in forms))
        return [result if isinstance(result, Tensor) else result.data]

    return run


def _form(value: Value) -> int:
    """How many pieces an operand's data is saved in, or 0 for anything else."""
    return max(1, len(value.parts)) if isinstance(value, Operand) else 0


def _flatten(value: Value) -> list[Tensor | None]:
    if not isinstance(value, Operand):
        return [value]
    if value.parts:
        return [*value.parts, value.scale_inv, value.scale]
    return [value.data, value.scale_inv, None]


def _unflatten(form: int, tensors: Iterator[Any]) -> Value:
    if form == 0:
        return next(tensors)
    *parts, scale_inv, scale = (next(tensors) for _ in range(form + 2))
    if parts[0].dim() == 0:  # the engine's placeholder: operands are matrices
        return DROPPED
    return Operand(parts[0] if form == 1 else torch.cat(parts), scale_inv, scale)

"""Lists what to try when memory has run out, and leaves out what is set already or cannot help."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ....common.sizes import MIB, format_bytes
from ..._torch import private
from ..params.offloader import LayeredModel, ParamOffloader
from ..platform.device import Device, may_expand_segments
from ..platform.views import tensors_of
from ..policy.base import Policy
from ..policy.fitting import Fitting

_NOTICEABLE = 0.05  # of the device, from which some use of it is worth a line
_MUCH = 0.25
_NEARLY_ALL = 0.95
_LOWER_BUDGET = 0.8  # of the limit in force, which leaves room for what a first step cannot foresee
_FLOAT32_BYTES = 4


class Shortage(NamedTuple):
    """The device's memory at the moment when it ran out."""

    capacity: int  # that this process may use
    withheld: int  # the rest of the device
    stranded: int  # free, but in pieces
    before: int  # allocated when the pass began
    trains: bool
    is_in_the_loss: bool  # or anywhere else between the last layer's forward and its backward
    policys_remedy: str


def remedies(
    shortage: Shortage, policy: Policy, offloader: ParamOffloader | None, fitting: Fitting | None
) -> list[str]:
    """Returns whole sentences, with first those that cost the user least."""
    found = [*filter(None, [shortage.policys_remedy]), *_for_the_device(shortage)]
    if policy.has_memory_budget and fitting is not None:
        found += _for_a_whole_step(shortage, fitting)
    else:
        found += _for_saved_tensors(shortage, offloader)
    if shortage.before < _NEARLY_ALL * shortage.capacity or not found:
        found.append(_for_the_batch(shortage, fitting))
    return found


def _for_the_device(shortage: Shortage) -> Iterator[str]:
    if shortage.stranded > _NOTICEABLE * shortage.capacity and may_expand_segments():
        yield "Start the program with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    yield from _for_other_processes(shortage.withheld, shortage.capacity)


def _for_other_processes(withheld: int, capacity: int) -> Iterator[str]:
    if withheld > _MUCH * capacity:
        yield (
            f"Give this process more of the GPU. Other programs, or a limit from "
            f"set_per_process_memory_fraction, keep {format_bytes(withheld)} from it."
        )


def _for_saved_tensors(shortage: Shortage, offloader: ParamOffloader | None) -> Iterator[str]:
    moved = "weights, gradients and optimizer state" if shortage.trains else "weights"
    how = "Use enable_offload(model, memory_budget='auto') in place of the context"
    if offloader is not None:
        how = "Give enable_offload memory_budget='auto' in place of its present limit"
    yield f"{how}. That also offloads {moved}, and computes the loss and the MLPs in tiles."


def _for_a_whole_step(shortage: Shortage, fitting: Fitting) -> Iterator[str]:
    capacity, trains = shortage.capacity, shortage.trains
    lower = int(_LOWER_BUDGET * min(fitting.limit, capacity))
    if shortage.policys_remedy and lower > shortage.before:
        yield (
            "If a trainer ends at the error, have the first step leave more room, with "
            f"enable_offload(model, memory_budget='{lower // MIB}MiB')."
        )
    models: list[Any] = fitting.inventory.optimizers.models.alive()
    residents = [each.inventory.census().resident for each in models]
    if (foreign := shortage.before - sum(map(sum, residents))) > _MUCH * capacity:
        advice = (
            f"Free the {format_bytes(foreign)} of tensors that are not this model's, and so are "
            "never offloaded. If they are another model's, call enable_offload on that too."
        )
        if fitting.trains_large_weights and not fitting.clock.knows_an_optimizer:
            advice += " If they are an optimizer's, use an optimizer with less state."
        yield advice
    elif sum(each.gradients + each.optimizer for each in residents) > _MUCH * capacity:
        yield "Train fewer parameters, as LoRA does, or use an optimizer with less state."
    if not fitting.may_tile:
        yield "Leave out recompute=False, so that the loss and the MLPs can run in tiles."
    elif shortage.is_in_the_loss and _FLOAT32_BYTES * fitting.input.logits > _MUCH * capacity:
        yield (
            "If the traceback shows a use of all the logits at once, use a slice of them, or "
            "reduce them along their last dimension first."
        )
    has_tiles = fitting.plan.tiles_layers or fitting.tiles_loss
    if trains and has_tiles and fitting.is_exact and fitting.trains_large_weights:
        yield "Give exact=False, which needs less memory, and rounds the gradients differently."


def _for_the_batch(shortage: Shortage, fitting: Fitting | None) -> str:
    if fitting is not None and fitting.input.is_one_sequence:
        return f"Use a shorter sequence than this one, of {fitting.input.tokens:,} tokens."
    accumulate = ", with gradient accumulation to make up for it" * shortage.trains
    return f"Use fewer tokens in a batch{accumulate}."


def remedies_on_moving(device: Device, policy: Policy, model: LayeredModel) -> list[str]:
    """Returns the same for a model that did not even get as far as the device."""
    if not policy.has_memory_budget:
        return ["Give memory_budget='auto', which moves only the weights that fit."]
    capacity, used = device.capacity(), device.usage().used
    with private.no_torch_function():
        tensors = tensors_of(model.module)
        used -= sum(each.nbytes for each in tensors if each.device == device.where)
        wide = sum(each.numel() for each in tensors if each.dtype == torch.float32)
        is_wide = 2 * wide > sum(each.numel() for each in tensors)
    return [
        "What lies outside the layers, such as the embedding and the head, has to fit there.",
        *["Load the model in bfloat16, which takes half as much as float32."] * is_wide,
        *[f"Free the {format_bytes(used)} that other tensors hold."] * (used > _MUCH * capacity),
        *_for_other_processes(device.total_bytes() - capacity, capacity),
    ]

"""Offers each compiled graph that a layer runs as one recompute candidate.

Its kernels cannot be told apart, so it is replayed whole, from its inputs. That runs none of the
model's Python, and so repeats no side effect and cannot make the compiler start again.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import autocasting, compiled_graphs, dispatch, private
from ..._torch.compiled_graphs import CompiledGraph
from ..._torch.compiler import never_compiled
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, has_plain_storage, tensors_in
from ..recompute.operators import Operator, OperatorCall, results_of
from ..recompute.tape import RecomputeCandidate
from .hooks import current_recorder, described_by_its_module
from .replays import LayerReplays

_NAME = "compiled"
_PLAIN_VALUES = Tensor, int, float, type(None)  # a generator, for one, is its owner's to advance
_PADDED_ABOVE = 0.9  # the share of a storage that is in use. A slice of it has less.


class GraphRecorder:
    """Has graphs recorded for as long as it lives. It holds nothing, so one serves all engines."""

    def __init__(self) -> None:
        compiled_graphs.watch(self)

    def run_graph(self, graph: CompiledGraph, inputs: list[Any]) -> Sequence[Any]:
        recorder = None if graph.is_repeatable is False else current_recorder()
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        if recorder is None or not tensors or not _can_be_given_again(graph, inputs):
            return graph.run(inputs)
        recorder = current_recorder(next((t for t in tensors if not t.is_cpu), None))
        name = None if recorder is None else recorder.name_candidate(_NAME)
        if recorder is None or name is None or not recorder.replays().tape.can_hold(tensors):
            return graph.run(inputs)
        return described_by_its_module(_run_as_step, recorder.replays(), name, graph, inputs)


def _can_be_given_again(graph: CompiledGraph, inputs: Sequence[Any]) -> bool:
    """What it writes, such as a batch norm's statistics, has to be small enough to copy."""
    are_plain = all(isinstance(each, _PLAIN_VALUES) for each in inputs)
    return are_plain and all(inputs[place].nbytes < SMALLEST_MOVED for place in graph.written)


def _run_as_step(
    replays: LayerReplays, name: str, graph: CompiledGraph, inputs: list[Any]
) -> Sequence[Any]:
    device = replays.tape.device
    rerun = Operator(None, functools.partial(_run_on_copies, graph), _NAME, is_random=True)
    call = OperatorCall(rerun, device)
    sources = call.take_arguments(_with_copies(graph, inputs), {})
    assert sources is not None
    results = list(_first_run(graph, inputs, device.where))
    if not (graph.is_repeatable and any(each is not None for each in _to_make_again(results))):
        return results
    trial = replays.run_instead(name, results, functools.partial(call, *sources))
    replays.add_candidate(RecomputeCandidate(name, call, sources, _to_make_again(results)), trial)
    return results


def _with_copies(graph: CompiledGraph, inputs: Sequence[Any]) -> list[Any]:
    return [each.clone() if place in graph.written else each for place, each in enumerate(inputs)]


def _run_on_copies(graph: CompiledGraph, *inputs: Any) -> Sequence[Any]:
    return graph.run(_with_copies(graph, inputs))


def _first_run(graph: CompiledGraph, inputs: list[Any], where: torch.device) -> Sequence[Any]:
    """Runs it for the program, and finds out whether it may run again if that is not known."""
    if graph.is_repeatable is not None:
        return results_of(graph.run(inputs))
    inspector = _Inspector(where)
    results = inspector.look_into(graph.run, inputs)
    graph.is_repeatable = inspector.is_repeatable
    return results_of(results)


class _Inspector(dispatch.OperatorMode):
    """Looks for what no trial may repeat: a collective, say, which other ranks would not join."""

    def __init__(self, where: torch.device) -> None:
        self.is_repeatable = True
        self._where = where

    def look_into(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            private.push_mode(self)
            return function(*args)
        finally:
            dispatch.remove_mode(self)

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, dispatch.schema_of(overload)
        tensors = tensors_in((args, kwargs))
        if schema is None or schema.communicates:
            self.is_repeatable = False
        if self.is_repeatable and tensors and dispatch.is_custom_operator(overload):
            kernel = functools.partial(dispatch.run_kernel, overload, tensors[0].device.type)
            return self.look_into(autocasting.call_as_the_caller, kernel, args, kwargs)
        returned = (overload if schema is None else schema.call)(*args, **kwargs)
        is_random = schema is not None and torch.Tag.nondeterministic_seeded in overload.tags
        if is_random and getattr(results_of(returned)[0], "device", None) != self._where:
            self.is_repeatable = False  # only our own device's generator is put back
        return returned


def _to_make_again(results: Sequence[Any]) -> list[Any]:
    """Returns ``results``, with None for each that a replay would not fill byte for byte.

    A backend may pad rows, and leave the gaps unfilled. A CUDA graph's memory is not ours to free.
    """
    tensors = [each for each in results if isinstance(each, Tensor) and has_plain_storage(each)]
    used: Counter[torch.UntypedStorage] = Counter()
    views = {(tensor.untyped_storage(), View.of(tensor)): tensor.nbytes for tensor in tensors}
    for (storage, _), nbytes in views.items():
        used[storage] += nbytes
    whole = {
        id(tensor)
        for tensor in tensors
        if (storage := tensor.untyped_storage()).resizable()
        and storage.nbytes() >= SMALLEST_MOVED
        and not _PADDED_ABOVE < used[storage] / storage.nbytes() < 1
    }
    return [each if id(each) in whole else None for each in results]

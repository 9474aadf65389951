"""Follows the compiled graphs that a layer runs, and offers each as one recompute candidate.

A graph's kernels cannot be told apart, so it is replayed whole, from its inputs. That runs none of
the model's Python, and so repeats no side effect and cannot make the compiler start again.
"""

import contextlib
import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import autocasting, compiled_graphs, dispatch, private
from ..._torch.compiled_graphs import CompiledGraph
from ..._torch.compiler import never_compiled
from ..opaque.call import Arguments, CannotRepeat
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, has_plain_storage, tensors_in
from ..recompute.operators import Operator, OperatorCall, results_of
from ..recompute.tape import RecomputeCandidate
from ..tensors.ledger import Ledger
from .hooks import current_recorder, described_by_its_module
from .replays import LayerReplays

_NAME = "compiled"
_PLAIN_VALUES = Tensor, int, float, type(None)  # a generator, for one, is its owner's to advance
_PADDED_ABOVE = 0.9  # the share of a storage that is in use. A slice of it has less.

_Runner = Callable[[list[Any]], Sequence[Any]]


class GraphRecorder:
    """Has graphs recorded for as long as it lives. It holds nothing, so one serves all engines."""

    def __init__(self) -> None:
        compiled_graphs.watch(self)

    def run_graph(self, graph: CompiledGraph, inputs: list[Any]) -> Sequence[Any]:
        on_a_gpu = (each for each in inputs if isinstance(each, Tensor) and not each.is_cpu)
        if (recorder := current_recorder(next(on_a_gpu, None))) is None:
            return graph.run(inputs)
        ledger = recorder.pass_.resources.ledger
        if graph.around_backward is None and ledger.probe is not None:
            ledger.probe(was_one_off=True)  # the compiler has just been timing kernels
        measured = graph.around_backward = functools.partial(_measured, weakref.ref(ledger))
        run = functools.partial(measured, graph.run)
        name = None if graph.is_repeatable is False else recorder.name_candidate(_NAME)
        sources: list[Tensor] = []
        rerun = None if name is None else _rerun_of(graph, run, inputs, sources)
        if name is None or rerun is None or not recorder.replays().tape.can_hold(sources):
            return run(inputs)
        candidate = RecomputeCandidate(name, rerun, sources, ())
        step = recorder.replays(), candidate, graph, functools.partial(run, inputs)
        return described_by_its_module(_run_as_step, *step)


def _rerun_of(
    graph: CompiledGraph, run: _Runner, inputs: Sequence[Any], sources: list[Tensor]
) -> Callable[..., Sequence[Any]] | None:
    """Fills ``sources`` with the plain tensors in ``inputs``, and returns a function of those.

    That writes only copies, so a batch norm counts each batch once. There is none if the graph
    writes much, or takes anything but tensors and numbers.
    """

    def rerun(*tensors: Tensor) -> Sequence[Any]:
        built = [build(tensors) for build in builders]
        return run([each.clone() if n in graph.written else each for n, each in enumerate(built)])

    builders: list[Callable[[Sequence[Tensor]], Any]] = []
    with contextlib.suppress(CannotRepeat):
        for place, value in enumerate(inputs):
            is_plain = isinstance(value, Tensor) and has_plain_storage(value)
            is_written = place in graph.written
            if is_plain and not (is_written and value.nbytes >= SMALLEST_MOVED):
                builders.append(operator.itemgetter(len(sources)))
                sources.append(value.clone() if is_written else value)
            elif isinstance(value, _PLAIN_VALUES) and not is_written:
                builders.append(Arguments(value, sources).build)
    return rerun if len(builders) == len(inputs) else None


def _run_as_step(
    replays: LayerReplays,
    candidate: RecomputeCandidate,
    graph: CompiledGraph,
    run: Callable[[], Sequence[Any]],
) -> Sequence[Any]:
    device, (name, rerun, sources, *_) = replays.tape.device, candidate
    call = OperatorCall(Operator(None, rerun, _NAME, is_random=True), device)
    call.take_arguments(sources, {})
    if graph.is_repeatable is None:
        inspector = _Inspector(device.where)
        results = list(_call_under(inspector, run))
        graph.is_repeatable = inspector.is_repeatable
    else:
        results = list(run())
    if graph.is_repeatable and any(each is not None for each in _to_make_again(results)):
        trial = replays.run_instead(name, results, functools.partial(call, *sources))
        made = _to_make_again(results)
        replays.add_candidate(candidate._replace(function=call, results=made), trial)
    return results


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


# Looking at a graph's operators


def _call_under(mode: dispatch.OperatorMode, function: Callable[..., Any], *args: Any) -> Any:
    try:
        private.push_mode(mode)
        return function(*args)
    finally:
        dispatch.remove_mode(mode)


def _measured(ledger: weakref.ref[Ledger], function: Callable[..., Any], *args: Any) -> Any:
    probe = getattr(ledger(), "probe", None)
    return function(*args) if probe is None else _call_under(_Sampler(probe), function, *args)


class _Sampler(dispatch.OperatorMode):
    """Reads the allocator at each operator, or all that a graph allocates would count at once."""

    def __init__(self, probe: Callable[[], None]) -> None:
        self._probe = probe

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        schema = dispatch.schema_of(overload)
        if schema is None or not schema.is_view:
            self._probe()
        return (overload if schema is None else schema.call)(*args, **kwargs or {})


class _Inspector(dispatch.OperatorMode):
    """Looks for what no trial may repeat: a collective, say, which other ranks would not join."""

    def __init__(self, where: torch.device) -> None:
        self.is_repeatable = True
        self._where = where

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
            return _call_under(self, autocasting.call_as_the_caller, kernel, args, kwargs)
        returned = (overload if schema is None else schema.call)(*args, **kwargs)
        is_random = schema is not None and torch.Tag.nondeterministic_seeded in overload.tags
        if is_random and getattr(results_of(returned)[0], "device", None) != self._where:
            self.is_repeatable = False  # only our own device's generator is put back
        return returned

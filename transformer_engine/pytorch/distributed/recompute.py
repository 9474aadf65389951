"""Implements checkpointing that also repeats the FP8 context and model-parallel random numbers."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn

from .._torch import checkpoint_bypass, private, tensor_state
from .._torch.compiler import never_compiled
from ..common_types import ProcessGroup, TrackerGetter
from ..options import divide
from ..quantization import state, tape
from .collectives import Gather, Shard

_DIAGNOSTICS = ("determinism_check", "debug")  # of torch's non-reentrant checkpoint
_TENSOR = object()  # stands where a tensor was taken out of a nest
_Context = contextlib.AbstractContextManager[Any]


def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Marks the two runs of a checkpoint that is made elsewhere, so that FP8 scales repeat.

    Each module's second runs must come in the order of its first runs.
    """
    if not activation_recompute:
        return contextlib.nullcontext()
    return tape.marked(is_second_run=recompute_phase)


class _Nest:
    """Holds what is left of nested lists, tuples and dicts once their tensors are taken out.

    Autograd sees only the tensors that are passed one by one.
    """

    def __init__(self, leaves: list[Any], structure: Any, places: list[int]) -> None:
        self.leaves, self._structure, self._places = leaves, structure, places

    @classmethod
    def split(cls, value: Any) -> tuple["_Nest", list[Tensor]]:
        """Returns the nest and its tensors, each of them once."""
        leaves, structure = private.tree_flatten(value)
        found = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        distinct = {id(tensor): tensor for tensor in found}
        places = {key: place for place, key in enumerate(distinct)}
        rest = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return cls(rest, structure, [places[id(each)] for each in found]), [*distinct.values()]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        found = (tensors[place] for place in self._places)
        leaves = [next(found) if leaf is _TENSOR else leaf for leaf in self.leaves]
        return private.tree_unflatten(leaves, self._structure)


class _Repeatable:
    """Calls a function, and on later calls puts back the state that the first one saw.

    Torch's checkpoint calls it with the saved tensors, and restores autocast and its generators.

    Args:
        function: What to run.
        arguments: Its positional and its keyword arguments, for the first run.
        rebuild: Makes those again from the saved tensors, for the later runs.
        get_tracker: Returns the tracker of the random streams to rewind.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        rebuild: Callable[[Sequence[Tensor]], Any],
        get_tracker: TrackerGetter | None,
    ) -> None:
        self._function, self._first_arguments, self._rebuild = function, arguments, rebuild
        self._tracker = None if get_tracker is None else get_tracker()
        self._random_states = {} if self._tracker is None else _copied(self._tracker.get_states())
        self._fp8 = state.active.state

    def __call__(self, *tensors: Tensor) -> Any:
        if self._first_arguments is not None:
            (args, kwargs), self._first_arguments = self._first_arguments, None
            return self._function(*args, **kwargs)
        args, kwargs = self._rebuild(tensors)
        with self._rewound(), state.using(self._fp8):
            return self._function(*args, **kwargs)

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        if self._tracker is None:
            yield
            return
        latest = self._tracker.get_states()
        self._tracker.set_states(_copied(self._random_states))
        try:
            yield
        finally:
            self._tracker.set_states(latest)


def _copied(states: dict[str, Any]) -> dict[str, Any]:
    """Copies a tracker's states. Those of a graph-safe one are generators, which move on."""
    return {
        name: each.clone_state() if isinstance(each, torch.Generator) else each
        for name, each in states.items()
    }


@never_compiled
def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: TrackerGetter | None = None,
    tp_group: ProcessGroup | None = None,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """Calls ``function(*args, **kwargs)``, saves only its inputs, and runs it again in backward.

    Arguments and results may be nested in lists, tuples and dicts. Parameters get their gradients
    even if no input needs one. ``context_fn``, ``determinism_check`` and ``debug`` are torch's.
    The 1.4 form, with the next three arguments given by position, works too.

    Args:
        function: What to run.
        distribute_saved_activations: Whether each rank of ``tp_group`` saves only its share of
            the first argument, which must be the same on all of them.
        get_rng_state_tracker: Returns the tracker whose random streams the function draws from.
        tp_group: The tensor-parallel ranks.
        use_reentrant: Whether the first run has gradients off, and the second a backward of its
            own. That rules out ``torch.autograd.grad`` and ``backward(inputs=...)``.
    """
    if _is_positional_form(args):
        distribute_saved_activations, get_rng_state_tracker, tp_group = args[:3]
        args = args[3:]
    make_contexts = kwargs.pop("context_fn", torch.utils.checkpoint.noop_context_fn)
    options = {name: kwargs.pop(name) for name in _DIAGNOSTICS if name in kwargs}
    if not torch.is_grad_enabled():
        with make_contexts()[0]:
            return function(*args, **kwargs)

    nest, tensors = _Nest.split((args, kwargs))
    if checkpoint_bypass.is_bypassed(function, (*args, *kwargs.values()), make_contexts):
        if use_reentrant:
            args, kwargs = nest.filled(checkpoint_bypass.through_nodes(tensors))
        return function(*args, **kwargs)
    rebuild: Callable[[Sequence[Tensor]], Any] = nest.filled
    if distribute_saved_activations:
        rebuild, tensors[0] = _with_first_input_sharded(rebuild, args, tp_group)
    run = _Repeatable(function, (args, kwargs), rebuild, get_rng_state_tracker)
    with checkpoint_bypass.kept():
        if use_reentrant and not _is_frozen(function, tensors):
            return _reentrant(run, tensors, *make_contexts())
        if all(tensor.is_cpu for tensor in tensors) and torch.cuda.is_initialized():
            tensors.append(_anchor())
        return torch.utils.checkpoint.checkpoint(
            run, *tensors, use_reentrant=False, context_fn=make_contexts, **options
        )


def _anchor() -> Tensor:
    """Returns an empty input, since torch rewinds the generators of its inputs' devices only."""
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    return torch.empty(0, dtype=torch.float32, device=device)


def _is_frozen(function: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    """Returns whether it is a module in which nothing needs a gradient.

    A reentrant checkpoint would run it again for nothing.
    """
    if not isinstance(function, nn.Module) or any(each.requires_grad for each in inputs):
        return False
    return not any(each.requires_grad for each in function.parameters())


def _reentrant(
    run: _Repeatable, inputs: Sequence[Tensor], first_context: _Context, second_context: _Context
) -> Any:
    """Runs torch's reentrant checkpoint, with an anchor as one more input and output.

    The anchor needs a gradient, so backward gets here even if only parameters need one.
    """
    results: list[_Nest] = []

    def run_flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        if results:
            with second_context:
                return *_Nest.split(run(*tensors[:-1]))[1], tensors[-1]
        versions = [tensor_state.version(each) for each in tensors]
        with first_context:
            nest, outputs = _Nest.split(run())
        _check_first_run(nest, versions != [tensor_state.version(each) for each in tensors])
        results.append(nest)
        # Or autograd would take over a Parameter that is returned, and forbid writes to a view.
        return tuple(each.detach() for each in (*outputs, tensors[-1]))

    anchor = _anchor().requires_grad_()
    outputs = torch.utils.checkpoint.checkpoint(run_flat, *inputs, anchor, use_reentrant=True)
    return results[0].filled(outputs)


def _check_first_run(result: _Nest, has_changed_an_input: bool) -> None:
    """Refuses what would give a reentrant checkpoint wrong gradients, or none."""
    if has_changed_an_input:
        raise RuntimeError(
            "The checkpointed function has changed one of its arguments in place, so its second "
            "run would start from other values. Have it work on a clone."
        )
    for leaf in result.leaves:
        is_record = dataclasses.is_dataclass(leaf) or isinstance(leaf, types.SimpleNamespace)
        fields = private.tree_leaves(getattr(leaf, "__dict__", {})) if is_record else ()
        if any(isinstance(each, Tensor) and each.is_floating_point() for each in fields):
            raise TypeError(
                f"A reentrant checkpoint cannot give gradients to the tensors in a "
                f"{type(leaf).__name__}. Return a tuple, list or dict, or pass use_reentrant=False."
            )


def _is_positional_form(args: tuple[Any, ...]) -> bool:
    return (
        len(args) >= 3
        and isinstance(args[0], bool)
        and (args[1] is None or callable(args[1]))
        and (args[2] is None or isinstance(args[2], dist.ProcessGroup))
    )


def _with_first_input_sharded(
    rebuild: Callable[[Sequence[Tensor]], Any], args: tuple[Any, ...], group: ProcessGroup | None
) -> tuple[Callable[[Sequence[Tensor]], Any], Tensor]:
    """Returns a ``rebuild`` that gathers the first input, and this rank's shard of that."""
    if not (dist.is_initialized() and args and isinstance(args[0], Tensor)):
        raise ValueError(
            "distribute_saved_activations needs torch.distributed to be initialised, and a tensor "
            "as the function's first argument."
        )
    ranks = dist.group.WORLD if group is None else group
    assert ranks is not None
    shape = args[0].shape
    divide("The first input's size", shape.numel(), "the size of tp_group", ranks.size())

    def gather_and_rebuild(tensors: Sequence[Tensor]) -> Any:
        return rebuild([Gather.apply(tensors[0], ranks, False).view(shape), *tensors[1:]])

    return gather_and_rebuild, Shard.apply(args[0].reshape(-1), ranks)

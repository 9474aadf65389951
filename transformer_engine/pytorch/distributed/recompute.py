"""Implements checkpointing that also repeats the FP8 context and model-parallel random numbers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor

from .._torch.compiler import never_compiled
from ..common_types import ProcessGroup, TrackerGetter
from ..options import divide
from ..quantization import state, tape
from .collectives import Gather, Shard

_TORCH_OPTIONS = ("context_fn", "determinism_check", "debug")


def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Marks the two runs of a checkpoint that is made elsewhere, so that FP8 scales repeat.

    Each module's second runs must come in the order of its first runs.
    """
    if not activation_recompute:
        return contextlib.nullcontext()
    return tape.marked(is_second_run=recompute_phase)


class _Repeatable:
    """Calls a function, and on later calls puts back the state that the first one saw."""

    def __init__(self, function: Callable[..., Any], get_tracker: TrackerGetter | None) -> None:
        self._function = function
        self._tracker = None if get_tracker is None else get_tracker()
        self._random_states = None if self._tracker is None else self._tracker.get_states()
        self._fp8 = state.active.state
        self._has_run = False

    def __call__(self, *args: Any) -> Any:
        if not self._has_run:
            self._has_run = True
            return self._function(*args)
        with self._rewound(), state.using(self._fp8):
            return self._function(*args)

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        if self._tracker is None or self._random_states is None:
            yield
            return
        latest = self._tracker.get_states()
        self._tracker.set_states(dict(self._random_states))
        try:
            yield
        finally:
            self._tracker.set_states(latest)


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

    The 1.4 form, with the next three arguments given by position, works too.

    Args:
        function: What to run.
        distribute_saved_activations: Whether each rank of ``tp_group`` saves only its share of
            the first argument, which must be the same on all of them.
        get_rng_state_tracker: Returns the tracker whose random streams the function draws from.
        tp_group: The tensor-parallel ranks.
        use_reentrant: A speed hint. The non-reentrant method, which can do more, is always used.
    """
    if _is_positional_form(args):
        distribute_saved_activations, get_rng_state_tracker, tp_group = args[:3]
        args = args[3:]
    options = {name: kwargs.pop(name) for name in _TORCH_OPTIONS if name in kwargs}

    def run(*inputs: Any) -> Any:
        return function(*inputs, **kwargs)

    if distribute_saved_activations:
        run, args = _with_first_input_sharded(run, args, tp_group)
    repeatable = _Repeatable(run, get_rng_state_tracker)
    return torch.utils.checkpoint.checkpoint(repeatable, *args, use_reentrant=False, **options)


def _is_positional_form(args: tuple[Any, ...]) -> bool:
    return (
        len(args) >= 3
        and isinstance(args[0], bool)
        and (args[1] is None or callable(args[1]))
        and (args[2] is None or isinstance(args[2], dist.ProcessGroup))
    )


def _with_first_input_sharded(
    function: Callable[..., Any], args: tuple[Any, ...], group: ProcessGroup | None
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if not (dist.is_initialized() and args and isinstance(args[0], Tensor)):
        raise ValueError(
            "distribute_saved_activations needs torch.distributed to be initialised, and a tensor "
            "as the function's first argument."
        )
    ranks = dist.group.WORLD if group is None else group
    assert ranks is not None
    shape = args[0].shape
    divide("The first input's size", shape.numel(), "the size of tp_group", ranks.size())

    def run(shard: Tensor, *rest: Any) -> Any:
        return function(Gather.apply(shard, ranks, False).view(shape), *rest)

    return run, (Shard.apply(args[0].reshape(-1), ranks), *args[1:])

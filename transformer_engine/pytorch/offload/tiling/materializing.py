"""All that is known of one deferred tensor, and how it comes by its values."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._torch import dispatch, tensor_state
from ..._torch.transforms import unobserved
from ..platform.views import witness_of
from ..recompute.tape import RecomputeCandidate
from .graph import Input, Value, next_serial
from .host import TileRequest
from .nodes import Built, Saved, unpacked
from .program import Evaluation
from .scope import Scope
from .sources import Source


class State:
    """Owns a deferred tensor's sources until it is built, and its values from then on.

    A view has its base, as in torch. Building a view of all of it builds the base, so that a write
    to one shows in the other. A view of a part is built alone, which is what makes it cheap.
    """

    base: Tensor | None = None  # the deferred tensor that it is a view of...
    derive: Callable[[Tensor], Tensor] | None = None  # ...and the call that made it so

    def __init__(self, scope: Scope, value: Value, sources: Mapping[Input, Source]) -> None:
        self.scope = scope
        self.views: list[weakref.ref[Tensor]] = []
        self._values: Tensor | None = None  # with no history
        self._real: Tensor | None = None  # the same memory, with the history that later uses join
        self._is_bypassed = False  # an autograd Function took the deferred tensor itself
        self._materialized_views: list[Tensor] = []  # hollow, with their version counters
        self._evaluation: Evaluation | None = None
        self.rebind(value, sources)

    def rebind(self, value: Value, sources: Mapping[Input, Source]) -> None:
        self.value, self.sources = value, sources
        value.find_saved = _FromTheTensor(self)

    @property
    def is_materialized(self) -> bool:
        return self._values is not None or (
            self.base is not None and state_of(self.base).is_materialized
        )

    @property
    def is_changed(self) -> bool:
        """Whether it has been written since it was built."""
        is_own = self._values is not None and tensor_state.version(self._values) > 0
        return is_own or (self.base is not None and state_of(self.base).is_changed)

    @property
    def has_views(self) -> bool:
        return any(view() is not None for view in self.views)

    @property
    def may_be_rebound(self) -> bool:
        """Whether an operation in place can be recorded, as one that makes a new value."""
        is_shown = self.base is not None or self.has_views
        is_hidden_from_autograd = self.value.requires_grad and not torch.is_grad_enabled()
        return not (is_shown or self.value.is_watched or is_hidden_from_autograd)

    def real(self, deferred: Tensor, is_written: bool = False) -> Tensor:
        """An ordinary tensor to use in its place."""
        self.check_views()
        if self.base is not None and self._follows_its_base(deferred, is_written):
            assert self.derive is not None
            base = state_of(self.base).real(self.base, is_written)
            with torch.set_grad_enabled(self.value.requires_grad):
                return self.derive(base)
        if self._real is not None:
            self.scope.hand_over(self._real)
            return self._real
        if self.is_changed and self.value.requires_grad:
            raise _changed_unseen()
        real = self._with_history(deferred, deferred)
        # Each use then has a way of its own to the tensor's step, where they add up in order.
        if is_written or not self._is_bypassed:
            self._real = real
        return real

    def bypass(self, deferred: Tensor) -> Tensor:
        """Its values, for code that autograd has linked to the deferred tensor itself."""
        self.check_views()
        if not self.value.requires_grad:
            return self.real(deferred).detach()
        if self.is_changed:
            raise _changed_unseen()
        if not self._is_bypassed:
            with torch.inference_mode(False), torch.enable_grad():
                kept = self._with_history(deferred, torch.empty(0, requires_grad=True))
                self.value.find_saved = _FromTheNode(kept, deferred)
            self._is_bypassed = self.value.is_watched = True
        return self._evaluated(deferred)

    def check_views(self) -> None:
        if any(map(tensor_state.version, self._materialized_views)):
            raise _changed_unseen()
        if self.base is not None and not self.is_materialized:
            state_of(self.base).check_views()

    def saved(self, shape: torch.Size) -> Saved:
        self._check_sources()
        return Saved.of(self._planned(shape), self.sources)

    def _follows_its_base(self, deferred: Tensor, is_written: bool) -> bool:
        assert self.base is not None
        base = state_of(self.base)
        if is_written or base.is_changed:
            return True
        is_whole = deferred.numel() == self.base.numel()
        return (is_whole or base.is_materialized) and not (
            self.value.is_watched or self._values is not None
        )

    def _with_history(self, deferred: Tensor, anchor: Tensor) -> Tensor:
        values = self._evaluated(deferred)
        if not self.value.requires_grad:
            return values
        saved = Saved.of(self._planned(deferred.shape), self.sources)
        serial = next_serial()
        for op in saved.evaluation.program.ops:
            op.sealed_at = op.sealed_at or serial
        with torch.inference_mode(False), torch.enable_grad(), self.scope.saving():
            link = functools.partial(Built.apply, anchor, self.scope.flow, [values], saved)
            return self.scope.on_its_stream(link)

    def _evaluated(self, deferred: Tensor) -> Tensor:
        if self._values is None:
            evaluate = functools.partial(self._evaluate, deferred.shape, deferred.is_inference())
            self._values = self.scope.on_its_stream(evaluate)
            if self.base is not None:
                state_of(self.base)._materialized_views.append(witness_of(self._values))
        self.scope.hand_over(self._values)
        return self._values

    @unobserved
    def _evaluate(self, shape: torch.Size, is_inference: bool) -> Tensor:
        evaluation, tensors, _ = self.saved(shape)
        sources = list(tensors.values())
        with torch.inference_mode(is_inference):
            (values,) = dispatch.as_kernels(evaluation, *sources)
            if not is_inference:
                tensor_state.set_version(values, 0)
        if self.scope.is_open:
            self.scope.host.add_candidate(
                RecomputeCandidate("tiles", evaluation, sources, [values])
            )
        return values

    def _planned(self, shape: torch.Size) -> Evaluation:
        if self._evaluation is None:
            host = self.scope.host
            evaluation = Evaluation(self.value, shape)
            program = evaluation.program
            whole = shape.numel() * self.value.dtype.itemsize
            size_tiles = host.size_tiles(TileRequest(program.total_rows, program.row_bytes, whole))
            evaluation.tile_rows, evaluation.after_tile = size_tiles.tile_rows, host.after_tile
            self._evaluation = evaluation
        return self._evaluation

    def _check_sources(self) -> None:
        """Until its scope closes, only the model's own forward has run."""
        device = self.scope.host.device
        for source in set(self.sources.values()):
            if source.has_changed or (not self.scope.is_open and source.has_other_values(device)):
                raise RuntimeError(
                    "This tensor was deferred to stay within memory_budget, and can no longer be "
                    "computed: a weight or an input that it comes from has changed since, as by an "
                    "optimizer's step. Read it before that (a slice is cheap, and .cpu() or "
                    ".tolist() keeps its values), or pass recompute=False."
                )


def state_of(deferred: Tensor) -> State:
    return vars(deferred)["_te_state"]


def _changed_unseen() -> RuntimeError:
    return RuntimeError(
        "A tensor that was deferred to stay within memory_budget has been written in place, in a "
        "way that this use of it cannot follow. Use the out-of-place form of that operation, or "
        "pass recompute=False."
    )


class _FromTheTensor:
    """Finds a value's sources when backward begins at the deferred tensor, which is then alive."""

    def __init__(self, state: State) -> None:
        self._state = weakref.ref(state)

    def __call__(self) -> Saved:
        state = self._state()
        assert state is not None
        return state.saved(torch.Size([state.value.op.rows.count, state.value.width]))


class _FromTheNode:
    """Finds them in a node that is in no graph, and that the deferred tensor's node keeps alive.

    That node refers to the value, so a reference from here would make a cycle through C++.
    """

    def __init__(self, materialized: Tensor, deferred: Tensor) -> None:
        offloader: Any = deferred.grad_fn
        offloader.metadata[self] = materialized.view_as(materialized).grad_fn
        self._node = weakref.ref(materialized.grad_fn)

    def __call__(self) -> Saved:
        return unpacked(self._node())

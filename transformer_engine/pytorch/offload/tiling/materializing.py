"""All that is known of one lazy tensor, and how it is materialized."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..._torch import dispatch, tensor_state
from ..._torch.transforms import unobserved
from ..platform.views import witness_of
from ..recompute.tape import RecomputeCandidate
from .graph import Input, RowValue, next_serial
from .nodes import MaterializeNode, Saved, unpacked
from .program import Evaluation
from .scope import Scope
from .sources import Source

_CHANGED_UNSEEN = (
    "A tensor that was made lazy to stay within memory_budget has been written in place, in a way "
    "that this use of it cannot follow. Use the out-of-place form of that operation, or pass "
    "recompute=False."
)


class LazyState:
    """Owns a lazy tensor's sources until it is materialized, and its values from then on.

    A view has its base, as in torch. A view of all of it materializes the base, so that a write to
    one shows in the other. A view of a part is materialized alone, which is what makes it cheap.
    """

    base: Tensor | None = None  # the lazy tensor that it is a view of
    derive: Callable[[Tensor], Tensor] | None = None  # makes this view of its base

    def __init__(self, scope: Scope, value: RowValue, sources: Mapping[Input, Source]) -> None:
        self.scope = scope
        self.views: list[weakref.ref[Tensor]] = []
        self._values: Tensor | None = None  # the materialized values, with no autograd history
        self._real: Tensor | None = None  # the same memory, with the history that later uses join
        self._is_bypassed = False  # an autograd Function took the lazy tensor itself
        self._materialized_views: list[Tensor] = []  # their version counters, with no memory
        self._evaluation: Evaluation | None = None
        self.rebind(value, sources)

    def rebind(self, value: RowValue, sources: Mapping[Input, Source]) -> None:
        self.value, self.sources = value, sources
        state = weakref.proxy(self)  # it is alive if backward begins at the lazy tensor
        value.find_saved = lambda: state.saved((state.value.op.rows.count, state.value.width))

    @property
    def is_materialized(self) -> bool:
        return self._values is not None or (
            self.base is not None and state_of(self.base).is_materialized
        )

    @property
    def is_changed(self) -> bool:
        """Returns whether it has been written since it was materialized."""
        is_own = self._values is not None and tensor_state.version(self._values) > 0
        return is_own or (self.base is not None and state_of(self.base).is_changed)

    @property
    def has_views(self) -> bool:
        return any(view() is not None for view in self.views)

    @property
    def may_be_rebound(self) -> bool:
        """Returns whether an operation in place can be recorded, as one that makes a new value."""
        is_aliased = self.base is not None or self.has_views
        is_hidden_from_autograd = self.value.requires_grad and not torch.is_grad_enabled()
        return not (is_aliased or self.value.is_watched or is_hidden_from_autograd)

    def real(self, lazy: Tensor, is_written: bool = False) -> Tensor:
        """Returns an ordinary tensor to use in place of ``lazy``."""
        self.check_views()
        if self.base is not None and self._follows_its_base(lazy, is_written):
            assert self.derive is not None
            base = state_of(self.base).real(self.base, is_written)
            with torch.set_grad_enabled(self.value.requires_grad):
                return self.derive(base)
        if self._real is not None:
            self.scope.hand_over(self._real)
            return self._real
        if self.is_changed and self.value.requires_grad:
            raise RuntimeError(_CHANGED_UNSEEN)
        real = self._with_history(lazy, lazy)
        # Each use then has a way of its own to the tensor's node, where they add up in order.
        if is_written or not self._is_bypassed:
            self._real = real
        return real

    def bypass(self, lazy: Tensor) -> Tensor:
        """Returns the values, for code that autograd has linked to ``lazy`` itself."""
        self.check_views()
        if not self.value.requires_grad:
            return self.real(lazy).detach()
        if self.is_changed:
            raise RuntimeError(_CHANGED_UNSEEN)
        if not self._is_bypassed:
            with torch.inference_mode(False), torch.enable_grad():
                kept = self._with_history(lazy, torch.empty(0, requires_grad=True))
                # The sources are saved in a node that is in no graph. The lazy tensor's node keeps
                # that alive, since a reference from the value would make a cycle through C++.
                node, owner = weakref.ref(kept.grad_fn), cast(Any, lazy.grad_fn)
                owner.metadata[node] = kept.view_as(kept).grad_fn
                self.value.find_saved = lambda: unpacked(node())
            self._is_bypassed = self.value.is_watched = True
        return self._evaluated(lazy)

    def check_views(self) -> None:
        if any(map(tensor_state.version, self._materialized_views)):
            raise RuntimeError(_CHANGED_UNSEEN)
        if self.base is not None and not self.is_materialized:
            state_of(self.base).check_views()

    def saved(self, shape: Sequence[int]) -> Saved:
        """Returns what computes the values, and raises if any of its sources has changed."""
        device = self.scope.host.device
        for source in set(self.sources.values()):
            # Until the scope closes only the model's own forward has run, so versions are enough.
            if source.has_changed or (not self.scope.is_open and source.has_other_values(device)):
                raise RuntimeError(
                    "This tensor was made lazy to stay within memory_budget, and can no longer be "
                    "computed: a weight or an input that it comes from has changed since, as by an "
                    "optimizer's step. Read it before that (a slice is cheap, and .cpu() or "
                    ".tolist() keeps its values), or pass recompute=False."
                )
        return self._saved_unchecked(shape)

    def _follows_its_base(self, lazy: Tensor, is_written: bool) -> bool:
        assert self.base is not None
        base = state_of(self.base)
        if is_written or base.is_changed:
            return True
        is_whole = lazy.numel() == self.base.numel()
        return (is_whole or base.is_materialized) and not (
            self.value.is_watched or self._values is not None
        )

    def _with_history(self, lazy: Tensor, anchor: Tensor) -> Tensor:
        values = self._evaluated(lazy)
        if not self.value.requires_grad:
            return values
        saved = self._saved_unchecked(lazy.shape)
        serial, router = next_serial(), self.scope.router
        for op in saved.evaluation.program.ops:
            op.sealed_at = op.sealed_at or serial
        with torch.inference_mode(False), torch.enable_grad(), self.scope.saving():
            return self.scope.on_its_stream(MaterializeNode.apply, anchor, router, [values], saved)

    def _evaluated(self, lazy: Tensor) -> Tensor:
        if self._values is None:
            self._values = self.scope.on_its_stream(self._evaluate, lazy.shape, lazy.is_inference())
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
            candidate = RecomputeCandidate("tiles", evaluation, sources, [values])
            self.scope.host.add_candidate(candidate)
        return values

    def _saved_unchecked(self, shape: Sequence[int]) -> Saved:
        if self._evaluation is None:
            self._evaluation = Evaluation(self.value, torch.Size(shape), self.scope.host)
        used = {inp: self.sources[inp] for inp in self._evaluation.program.sources}
        expected = {inp: source.expected for inp, source in used.items() if source.expected}
        return Saved(self._evaluation, {inp: src.tensor for inp, src in used.items()}, expected)


def state_of(lazy: Tensor) -> LazyState:
    return vars(lazy)["_te_state"]

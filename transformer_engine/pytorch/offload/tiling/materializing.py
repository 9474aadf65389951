"""All that is known of one lazy tensor, and how it is materialized."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ..._torch import dispatch, tensor_state
from ..._torch.transforms import unobserved
from ..recompute.tape import RecomputeCandidate
from .edits import ValueEdits
from .evaluation import Evaluation
from .graph import Input, RowValue, is_saved_by, next_serial
from .nodes import MaterializeNode, Saved, unpacked
from .program import Program
from .scope import Scope
from .sources import Source

CHANGED_UNSEEN = (
    "A tensor that was made lazy to stay within memory_budget has been written in place, in a way "
    "that this use of it cannot follow. Use the out-of-place form of that operation, or pass "
    "recompute=False."
)


class LazyState:
    """Owns a lazy tensor's sources until it is materialized, and its values from then on.

    A view has its base, as in torch, and shares its memory. Only a view of a part is materialized
    *alone* while its base is not, which is what makes it cheap. Nothing may then write to it, so a
    call that could has it share after all, and the views that are taken of it stay lazy.
    """

    base: Tensor | None = None  # the lazy tensor that it is a view of
    derive: Callable[[Tensor], Tensor] | None = None  # makes this view of its base

    def __init__(self, scope: Scope, value: RowValue, sources: Mapping[Input, Source]) -> None:
        self.scope = scope
        self.views: list[weakref.ref[Tensor]] = []
        self.is_alone = False
        self._values: Tensor | None = None  # the materialized values, with no autograd history
        self._real: Tensor | None = None  # the same memory, with the history that later uses join
        self._is_bypassed = False  # an autograd Function took the lazy tensor itself
        # The real tensors of the views of all of it, each with the node that it began with.
        self._whole_views: list[tuple[Tensor, Any]] = []
        self.rebind(value, sources)

    def rebind(self, value: RowValue, sources: Mapping[Input, Source]) -> None:
        self.value, self.sources = value, sources
        state = weakref.proxy(self)  # it is alive if backward begins at the lazy tensor
        value.find_saved = lambda: state._saved()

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
    def has_own_node(self) -> bool:
        """Returns whether the lazy tensor's node is where all its uses' gradients arrive."""
        return not (self.is_changed or (self.is_materialized and not self.value.requires_grad))

    @property
    def has_views(self) -> bool:
        return any(view() is not None for view in self.views)

    @property
    def may_be_rebound(self) -> bool:
        """Returns whether an operation in place can be recorded, as one that makes a new value."""
        is_aliased = self.base is not None or self.has_views
        is_hidden_from_autograd = self.value.requires_grad and not torch.is_grad_enabled()
        return not (is_aliased or self.value.is_watched or is_hidden_from_autograd)

    @property
    def input_bytes(self) -> int:
        """Returns the bytes of the least source that has wide rows, as a rule a hidden state."""
        wide = (source for inp, source in self.sources.items() if inp.by_rows and inp.width > 1)
        return min((source.nbytes for source in wide), default=0)

    def sources_to_be_updated(self) -> list[Source]:
        """Returns the trained weights that it still has to be computed from."""
        sources = () if self.is_materialized else set(self.sources.values())
        return [source for source in sources if source.awaits_an_update]

    def real(self, lazy: Tensor, is_written: bool = False) -> Tensor:
        """Returns an ordinary tensor to use in place of ``lazy``."""
        if self.base is not None and self._follows_its_base(lazy, is_written):
            assert self.derive is not None
            base = state_of(self.base).real(self.base, is_written)
            self._values, self._real, self.is_alone = None, None, False
            with torch.set_grad_enabled(self.value.requires_grad):
                return self.derive(base)
        for view, first_node in self._whole_views:
            if view.grad_fn is not first_node:  # so it has the history of a write
                with torch.enable_grad():
                    self._real, self._whole_views = view.view(lazy.shape), []
        values = self.evaluated(lazy, is_written)
        if self._real is not None:
            return self._real
        if self.is_changed and self._is_bypassed:
            raise RuntimeError(CHANGED_UNSEEN)
        real = self.with_history(values, lazy)
        # Each use then has a way of its own to the tensor's node, where they add up in order.
        if is_written or not self._is_bypassed:
            self._real = real
        if self.base is not None and not self.is_alone and self.value.requires_grad:
            self._root._whole_views.append((real, real.grad_fn))
        return real

    def bypass(self, lazy: Tensor) -> Tensor:
        """Returns the values, for code that autograd has linked to ``lazy`` itself."""
        values = self.evaluated(lazy, True)
        if self.value.requires_grad and self.is_changed:
            raise RuntimeError(CHANGED_UNSEEN)
        if self.value.requires_grad and not self._is_bypassed:
            with torch.inference_mode(False), torch.enable_grad():
                kept = self.with_history(values, torch.empty(0, requires_grad=True))
                # The sources are saved in a node that is in no graph. The lazy tensor's node keeps
                # that alive, since a reference from the value would make a cycle through C++.
                node, owner = weakref.ref(kept.grad_fn), cast(Any, lazy.grad_fn)
                owner.metadata[node] = kept.view_as(kept).grad_fn
                self.value.find_saved = lambda: unpacked(node())
            self._is_bypassed = self.value.is_watched = True
        has_new_data = self._real is not None and not self._real.is_set_to(values)
        return cast(Tensor, self._real).detach() if has_new_data else values

    def evaluated(self, lazy: Tensor, must_share: bool = False) -> Tensor:
        """Returns its values, with no history."""
        if self.base is not None and (self._values is None or self.is_alone):
            assert self.derive is not None
            base = state_of(self.base)
            is_whole = lazy.numel() == self.base.numel()
            if must_share or is_whole or base.is_materialized:
                with torch.inference_mode(lazy.is_inference()), torch.no_grad():
                    values = self.derive(base.evaluated(self.base, must_share)).detach()
                self._real = None if self.is_alone and not base.is_alone else self._real
                self._values, self.is_alone = values, base.is_alone
        if self._values is None:
            values = self.scope.on_its_stream(self._evaluate, lazy.shape, lazy.is_inference())
            self._values, self.is_alone = values, self.base is not None
            if not self.value.requires_grad:
                self.sources = {}
        self.scope.hand_over(self._values)
        return self._values

    @property
    def _root(self) -> "LazyState":
        return self if self.base is None else state_of(self.base)._root

    def _follows_its_base(self, lazy: Tensor, is_written: bool) -> bool:
        """Returns whether its history is that of its base, and not its own node.

        The gradients of calls that were recorded on it add up at that node, and so must later ones.
        """
        assert self.base is not None
        base = state_of(self.base)
        if is_written or base.is_changed:
            return True
        if self.value.is_watched or self._values is not None:
            return False
        if lazy.numel() == self.base.numel():
            return not (self.value.requires_grad and self.value.has_readers)
        return base.is_materialized

    def with_history(self, values: Tensor, anchor: Tensor) -> Tensor:
        """Returns an alias of ``values``, whose gradient is taken back through the tiles."""
        if not self.value.requires_grad:
            real = values
        else:
            saved, serial = self._saved(), next_serial()
            for op in Program([self.value]).ops:
                op.sealed_at = op.sealed_at or serial
            with torch.inference_mode(False), torch.enable_grad(), self.scope.saving():
                arguments = anchor, self.scope.router, [values], self.value, saved
                real = self.scope.on_its_stream(MaterializeNode.apply, *arguments)
        if self.value.edits is not None:
            self.value.edits.owner = id(real)
        return real

    @unobserved
    def _evaluate(self, shape: torch.Size, is_inference: bool) -> Tensor:
        scope, host = self.scope, self.scope.host
        evaluation = Evaluation(self.value, shape, host)
        sources = [self.sources[inp] for inp in evaluation.program.sources]
        tensors = {source: source.values(host, scope.is_open) for source in dict.fromkeys(sources)}
        operands = [tensors[source] for source in sources]
        host.checks.submit_later()
        with torch.inference_mode(is_inference):
            (values,) = dispatch.as_kernels(evaluation, *operands)
            if not is_inference:
                tensor_state.set_version(values, 0)
        host.device.lend(values.untyped_storage())
        if self.base is None and is_saved_by(scope.ops, self.value):
            self.value.edits = ValueEdits(values, host)
        if scope.is_open:
            host.add_candidate(RecomputeCandidate("tiles", evaluation, operands, [values]))
        return values

    @unobserved
    def _saved(self) -> Saved:
        """Returns what backward needs, to compute the values again."""
        used = {inp: self.sources[inp] for inp in Program([self.value]).sources}
        host = self.scope.host
        pairs = {source: source.for_saving(host) for source in dict.fromkeys(used.values())}
        return Saved(self.value.op.settings, {inp: pairs[used[inp]] for inp in used})


class ViewOfAPart(LazyState):
    """Stands for any view of a tensor that was materialized alone, so that a write is heard of."""

    def __init__(self, base: Tensor, derive: Callable[[Tensor], Tensor], real: Tensor) -> None:
        state = state_of(base)
        self.scope, self.value, self.sources, self.views = state.scope, state.value, {}, []
        self.base, self.derive, self._values = base, derive, None
        self._real, self._has_history = real, real.requires_grad

    has_own_node = False

    @property
    def is_alone(self) -> bool:  # type: ignore[override]
        return state_of(cast(Tensor, self.base)).is_alone

    def real(self, lazy: Tensor, is_written: bool = False) -> Tensor:
        assert self.base is not None and self.derive is not None and self._real is not None
        base = state_of(self.base).real(self.base, is_written)
        if base.untyped_storage() is not self._real.untyped_storage() or self.is_changed:
            with torch.set_grad_enabled(self._has_history):
                self._real = self.derive(base)
        return self._real

    def bypass(self, lazy: Tensor) -> Tensor:
        if self._has_history and self.is_changed:
            raise RuntimeError(CHANGED_UNSEEN)
        return self.evaluated(lazy, True)

    def evaluated(self, lazy: Tensor, must_share: bool = False) -> Tensor:
        return self.real(lazy, must_share).detach()


def state_of(lazy: Tensor) -> LazyState:
    return vars(lazy)["_te_state"]

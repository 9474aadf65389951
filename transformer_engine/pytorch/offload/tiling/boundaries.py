"""What becomes of deferred and marked tensors where a module or a scope ends."""

from typing import Any

from torch import Tensor

from ..._torch import private
from ..platform.views import tensors_in
from .graph import Form, ops_behind
from .lazy import LazyTensor, materialized, unmark_all
from .materializing import state_of
from .scope import Scope


def materialized_if_narrow(output: Any, wide: float) -> Any:
    """The same structure, in which only logits, which are over ``wide``, are still deferred."""

    def settled(tensor: Tensor) -> Tensor:
        return tensor if _may_stay_lazy(tensor, wide) else materialized(tensor)

    deferred = [each for each in tensors_in(output) if type(each) is LazyTensor]
    if all(_may_stay_lazy(each, wide) for each in deferred):
        return output
    return private.tree_map_only(LazyTensor, settled, output)


def finish(scope: Scope, output: Any, wide: float) -> Any:
    """Also builds what a hook or a module has kept, while the weights are still as they were."""
    output = materialized_if_narrow(output, wide)
    for tensor in [each for ref in scope.deferred if (each := ref()) is not None]:
        state = state_of(tensor)
        if not (state.is_materialized or state.has_views or _comes_from_logits(tensor, wide)):
            materialized(tensor)
    return output


def close(scope: Scope) -> None:
    """It may be repeated."""
    scope.close()
    unmark_all(scope)


def _may_stay_lazy(tensor: Tensor, wide: float) -> bool:
    state = state_of(tensor)
    is_wide = state.value.width > wide
    return is_wide and not state.is_materialized and _comes_from_logits(tensor, wide)


def _comes_from_logits(tensor: Tensor, wide: float) -> bool:
    ops = ops_behind([state_of(tensor).value])
    return any(op.form is Form.GEMM and op.results[0][0] > wide for op in ops)

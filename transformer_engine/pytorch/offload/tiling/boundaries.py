"""What becomes of deferred and marked tensors where a module or a scope ends."""

from typing import Any

from torch import Tensor

from ..._torch import private
from ..platform.views import tensors_in
from .building import state_of
from .deferred import Deferred, built, unmark_all
from .graph import Form, ops_behind
from .scope import Scope


def built_if_narrow(output: Any, wide: float) -> Any:
    """The same structure, in which only logits, which are over ``wide``, are still deferred."""

    def settled(tensor: Tensor) -> Tensor:
        return tensor if _may_stay_deferred(tensor, wide) else built(tensor)

    deferred = [each for each in tensors_in(output) if type(each) is Deferred]
    if all(_may_stay_deferred(each, wide) for each in deferred):
        return output
    return private.tree_map_only(Deferred, settled, output)


def finish(scope: Scope, output: Any, wide: float) -> Any:
    """Also builds what a hook or a module has kept, while the weights are still as they were."""
    output = built_if_narrow(output, wide)
    for tensor in [each for ref in scope.deferred if (each := ref()) is not None]:
        state = state_of(tensor)
        if not (state.is_built or state.has_views or _comes_from_logits(tensor, wide)):
            built(tensor)
    return output


def close(scope: Scope) -> None:
    """It may be repeated."""
    scope.close()
    unmark_all(scope)


def _may_stay_deferred(tensor: Tensor, wide: float) -> bool:
    state = state_of(tensor)
    is_wide = state.value.width > wide
    return is_wide and not state.is_built and _comes_from_logits(tensor, wide)


def _comes_from_logits(tensor: Tensor, wide: float) -> bool:
    ops = ops_behind([state_of(tensor).value])
    return any(op.form is Form.GEMM and op.results[0][0] > wide for op in ops)

"""What becomes of lazy and marked tensors where a module or a scope ends."""

from typing import Any

from torch import Tensor

from ..._torch import private
from ..platform.views import tensors_in
from . import dropout, losses, masks, stacks, totals
from .graph import Form, ops_behind
from .lazy import COMPOSITES, LazyTensor, materialized
from .lazy import close as close
from .materializing import state_of
from .scope import Scope

for _module in (dropout, losses, masks, stacks, totals):
    for _function, _composite in _module.FUNCTIONS.items():
        COMPOSITES.setdefault(_function, []).append(_composite)


def materialized_if_narrow(output: Any, wide: float) -> Any:
    """Returns ``output`` with its lazy tensors materialized, except logits wider than ``wide``."""

    def may_stay_lazy(tensor: Tensor) -> bool:
        state = state_of(tensor)
        is_wide = state.value.width > wide
        return is_wide and not state.is_materialized and _comes_from_logits(tensor, wide)

    if all(may_stay_lazy(tensor) for tensor in tensors_in(output) if type(tensor) is LazyTensor):
        return output
    return private.tree_map_only(
        LazyTensor, lambda tensor: tensor if may_stay_lazy(tensor) else materialized(tensor), output
    )


def finish(scope: Scope, output: Any, wide: float) -> Any:
    """Materializes ``output``, and what hooks or modules have kept, before the weights change."""
    output = materialized_if_narrow(output, wide)
    for tensor in scope.alive():
        state = state_of(tensor)
        if not (state.is_materialized or state.has_views or _comes_from_logits(tensor, wide)):
            materialized(tensor)
    return output


def _comes_from_logits(tensor: Tensor, wide: float) -> bool:
    ops = ops_behind([state_of(tensor).value])
    return any(op.form is Form.GEMM and op.results[0][0] > wide for op in ops)

"""Checks a call's queries, keys and values, and brings them into the one form that kernels get."""

from torch import Tensor

from .. import cpu_offload
from ..module.function import autocast_dtype
from ..options import check_choice

FORMATS = "sbhd", "bshd", "thd"


def separated(
    given: tuple[Tensor | None, ...], qkv: Tensor | None, kv: Tensor | None, dim: int
) -> list[Tensor]:
    """Returns the queries, keys and values: those ``given``, and views of any stacked ones."""
    present = [x for x in given if x is not None]
    if qkv is None and kv is None and len(present) == 3:
        return present
    name, stack, count = ("kv_layer", kv, 2) if qkv is None else ("qkv_layer", qkv, 3)
    is_wanted = [index < 3 - count for index in range(3)]
    has_both = qkv is not None and kv is not None
    if stack is None or has_both or [x is not None for x in given] != is_wanted:
        raise ValueError(
            "Attention needs query_layer, key_layer and value_layer; or query_layer and kv_layer; "
            "or qkv_layer alone."
        )
    check_choice("qkv_interleave_dim", dim, (-3, -2))
    if stack.dim() < 4 or stack.size(dim) != count:
        raise ValueError(
            f"With qkv_interleave_dim={dim}, {name} must end in "
            f"{f'({count}, heads, size)' if dim == -3 else f'(heads, {count}, size)'}: got "
            f"{tuple(stack.shape)}."
        )
    return [*present, *stack.unbind(dim)]


def checked(given: list[Tensor], layout: str, tails: list[tuple[int, int]]) -> list[Tensor]:
    """Returns the inputs with the batch first, and in the dtype to compute in.

    ``tails`` has the number and the size of each one's heads.
    """
    check_choice("qkv_format", layout, FORMATS)
    dtype = autocast_dtype(given[0])
    inputs = []
    for name, x, tail in zip(("query", "key", "value"), given, tails):
        if x.dim() != len(layout) or x.shape[-2:] != tail:
            raise ValueError(
                f"In the format {layout!r}, {name}_layer needs {len(layout)} dimensions "
                f"that end in (heads, size) = {tail}: got {tuple(x.shape)}."
            )
        x = cpu_offload.materialized(x if dtype is None else x.to(dtype))
        inputs.append(x.transpose(0, 1) if layout == "sbhd" else x)
    q, k, v = inputs
    has_other_batch = layout != "thd" and k.size(0) != q.size(0)
    if k.shape[:-2] != v.shape[:-2] or (has_other_batch and 1 not in (len(q), len(k))):
        raise ValueError(
            "Queries, keys and values need the same batch, and keys and values the same "
            f"length: with the batch first, they are {[tuple(x.shape) for x in inputs]}."
        )
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"Queries, keys and values need one dtype: got {[x.dtype for x in inputs]}. "
            "Convert them with .to(), or use torch.autocast."
        )
    if not has_other_batch:
        return inputs
    return [x.expand(len(k) if len(q) == 1 else len(q), -1, -1, -1) for x in inputs]

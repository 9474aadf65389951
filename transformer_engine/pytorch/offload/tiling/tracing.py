"""Finds the operators that one call of a function runs, by giving it tracers for tensors.

So nothing here knows of autocast, or of which kernels ``linear`` picks for which strides. Operators
on the weights alone, such as autocast's casts, run for real, and their results become sources.
Whether a function may be traced, or needs no values at all, goes by its name.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..._torch import private, saved_hooks
from .graph import Form
from .rules import Tracer

ABOUT_THE_SHAPE = {
    *("__hash__", "__len__", "device", "dim", "dtype", "element_size", "get_device", "itemsize"),
    *("layout", "names", "nbytes", "ndim", "ndimension", "nelement", "numel", "shape", "size"),
    *("storage_offset", "stride", "is_complex", "is_conj", "is_contiguous", "is_cpu", "is_cuda"),
    *("is_floating_point", "is_inference", "is_meta", "is_mkldnn", "is_mps", "is_neg", "is_nested"),
    *("is_quantized", "is_signed", "is_sparse", "is_sparse_csr", "is_xla", "is_xpu", "_base"),
    *("_version", "_is_view"),
}
ABOUT_THE_GRADIENT = {
    *("grad", "grad_fn", "is_leaf", "output_nr", "register_hook", "requires_grad", "retain_grad"),
    "retains_grad",
}
_ARITHMETIC = "add", "div", "floordiv", "matmul", "mod", "mul", "pow", "sub", "truediv"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in (*_ARITHMETIC, "and", "or", "xor"))}
# These are traced, as are torch's operators and the functions of torch.nn.functional.
_TRACED = {
    *("__abs__", "__getitem__", "__neg__", "bfloat16", "cpu", "cuda", "double", "float", "half"),
    *(f"__{side}{name}__" for side in ("", "r", "i") for name in _ARITHMETIC),
    *(f"__{name}__" for name in ("eq", "ge", "gt", "le", "lt", "ne")),
    *("long", "type"),
}
_NOT_TRACED = {"backward", "record_stream", "requires_grad_", "retain_grad", "set_", "detach_"}
# After these, any code may write the tensor with no version counted.
GIVE_THE_ADDRESS = {
    *("__array__", "__cuda_array_interface__", "__dlpack__", "data", "data_ptr", "numpy"),
    *("storage", "untyped_storage"),
}
# These read only the shape, dtype and device of their second argument.
TEMPLATE_COMES_SECOND = {"expand_as", "reshape_as", "to", "type_as", "view_as"}


def may_be_traced(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """Returns whether tracing is harmless: the function only runs operators on its tensors."""
    name = getattr(function, "__name__", "")
    if name in _NOT_TRACED or name in ABOUT_THE_SHAPE or "out" in kwargs:
        return False
    module = getattr(function, "__module__", None) or "torch"
    return module.partition(".")[0] == "torch" and (
        name in _TRACED
        or module == "torch.nn.functional"
        or (not name.startswith("__") and hasattr(torch.ops.aten, name))
    )


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE or name == "__set__" or (name[-1:] == "_" and name[-2:] != "__")


def trace(
    function: Callable[..., Any], args: Any, kwargs: Any, tracers: Mapping[int, Tracer]
) -> tuple[list[Tracer], Any] | None:
    """Calls ``function`` with ``tracers`` in place of the tensors whose ids are their keys.

    Returns its results, flattened, and their structure, or None unless it treats each row alone.
    """
    args, kwargs = private.tree_map_only(Tensor, lambda t: tracers.get(id(t), t), (args, kwargs))
    # The graph that autograd builds over the tracers is thrown away. That of a source, such as the
    # exponential of `kl_div`'s target, is not.
    discard = saved_hooks.PackHook(lambda t: None if isinstance(t, Tracer) else t.detach())
    try:
        with torch.autograd.graph.saved_tensors_hooks(discard, lambda packed: packed):
            returned = function(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # if the call is at fault, running it for real will say so
        return None
    results, spec = private.tree_flatten(returned)
    return (results, spec) if results and all(isinstance(r, Tracer) for r in results) else None


def by_rows(function: Callable[..., Tensor], rows: Tensor, *weights: Tensor | None) -> Tensor:
    """Calls a function that treats each row alone, and that is to be recorded as one operation.

    Each of ``weights`` is read whole by every tile, unless it has the same rows as ``rows``.
    """
    if not isinstance(rows, Tracer):
        if has_torch_function((rows, *weights)):
            return handle_torch_function(by_rows, (rows, *weights), function, rows, *weights)
        return function(rows, *weights)
    return rows.rules.apply(function, (rows, *weights), {}, Form.OTHER)[0]

"""What a function of torch's needs from a tensor, going by its name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._torch import private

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


def written_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the arguments that a call may write. ``.data`` counts: it hides later writes."""
    writes = is_in_place(name) or name == "data" or kwargs.get("inplace")
    written = [args[0]] if args and writes else []
    return private.tree_flatten([*written, kwargs.get("out")])[0]


def is_fsdps(hook: Callable[..., Any]) -> bool:
    """Returns whether FSDP made ``hook``, only to hear of backward. It reads no gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith("torch.distributed.fsdp")

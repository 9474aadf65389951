"""Torch's grouped GEMM, as Hopper runs it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .kernels import launch, matmul_seconds

_library = torch.library.Library("aten", "IMPL")


def _grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """One kernel for bfloat16. For other types the host waits for the offsets, and then loops."""
    dims = left.dim(), right.dim()
    groups = len(left if offs is None else offs)
    is_fused = left.dtype == torch.bfloat16
    rules = {
        "operands must have two or three dimensions": {*dims} <= {2, 3},
        "operands and result must have one type": left.dtype == right.dtype
        and out_dtype in (None, left.dtype),
        "inner sizes must match": left.size(-1) == right.size(-2),
        "there must be a matrix for each group": all(
            each.dim() == 2 or len(each) == groups for each in (left, right)
        ),
        "strides should be multiple of 16 bytes": _is_aligned(left) and _is_aligned(right),
        "offsets go with an operand of two dimensions": (offs is None) == (dims == (3, 3)),
        "offsets must be int32, on the device": offs is None
        or (offs.dtype == torch.int32 and offs.is_cuda),
        "a bias is not supported": bias is None,
        "there must be fewer than 1024 groups": groups < 1024 or not is_fused,
    }
    for rule, holds in rules.items():
        if not holds:
            raise RuntimeError(f"_grouped_mm: {rule}")

    def body(a: Tensor, b: Tensor, *rest: Tensor) -> None:
        *ends, result = rest
        for *factors, product in _groups(a, b, result, ends[0].tolist() if ends else None):
            torch.mm(*factors, out=product)

    out = _result(left, [*[groups] * (dims[0] == dims[1]), left.size(-2), right.size(-1)])
    if is_fused or offs is None:
        seconds = matmul_seconds(left[0] if dims == (3, 2) else left, right)
        reads = [left, right, *([] if offs is None else [offs])]
        launch("aten::_grouped_mm", body, reads, [out], seconds)
    else:
        body(left, right, offs, out)
    return out


def _is_aligned(matrix: Tensor) -> bool:
    strides = sorted(matrix.stride()[-2:])
    return strides[0] == 1 and not any(
        count * matrix.itemsize % 16 for count in (strides[1], matrix.storage_offset())
    )


def _result(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Each of its rows starts on a 16-byte boundary."""
    row = shape[-1] + -shape[-1] % (16 // like.itemsize)
    return like.new_empty_strided(shape, [shape[-2] * row, row, 1][-len(shape) :])


def _groups(
    left: Tensor, right: Tensor, out: Tensor, ends: list[int] | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    if ends is None:
        yield from zip(left, right, out)
        return
    for group, run in enumerate(map(slice, [0, *ends], ends)):
        if left.dim() == right.dim():
            yield left[:, run], right[run], out[group]
        elif left.dim() == 2:
            yield left[run], right[group], out[run]
        else:
            yield left[group], right[:, run], out[:, run]


def install() -> None:
    _library.impl("_grouped_mm", _grouped_mm, "CUDA")

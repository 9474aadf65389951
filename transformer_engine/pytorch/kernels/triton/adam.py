"""Holds the kernel that takes a step of Adam on a list of tensors, through a table of addresses."""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...uploads import upload
from ..types import AdamSettings
from .launch import Launcher

_BLOCK = 4096


@triton.jit
def _tensor_of(first_blocks: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns the number of the tensor that this program's block is in, by bisection."""
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(first_blocks + middle) <= tl.program_id(0)
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low


@triton.jit(do_not_specialize=["count"])
def adam_kernel(
    table: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    master: tl.tensor,
    count: tl.tensor,
    step_size: tl.tensor,
    root_of_correction: tl.tensor,
    first_share: tl.tensor,
    beta2: tl.tensor,
    second_share: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    DECOUPLES: tl.constexpr,
    HAS_REMAINDERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The table's rows are each tensor's first block, its length, and its address in each list.

    The other pointers only give the lists' dtypes. See Note [Remainders].
    """
    column = table + _tensor_of(table, count)
    at = (tl.program_id(0) - tl.load(column)) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(column + count)
    weights = tl.load(column + 2 * count).to(weight.dtype) + at
    gradients = tl.load(column + 3 * count).to(gradient.dtype) + at
    firsts = tl.load(column + 4 * count).to(exp_avg.dtype) + at
    seconds = tl.load(column + 5 * count).to(exp_avg_sq.dtype) + at
    if master is not None:
        masters = tl.load(column + 6 * count).to(master.dtype) + at

    if HAS_REMAINDERS:
        value = tl.load(weights, inside, 0.0).to(tl.float32)
        low = tl.load(masters, inside, 0).to(tl.int32)
        low = tl.where((value == 0) & (low < 0), 0, low)
        value = (value.to(tl.int32, bitcast=True) + low).to(tl.float32, bitcast=True)
    elif master is not None:
        value = tl.load(masters, inside, 0.0)
    else:
        value = tl.load(weights, inside, 0.0).to(tl.float32)
    slope = tl.load(gradients, inside, 0.0).to(tl.float32)
    first = tl.load(firsts, inside, 0.0).to(tl.float32)
    second = tl.load(seconds, inside, 1.0).to(tl.float32)

    if DECOUPLES:
        value -= decay * value
    else:
        slope += decay * value
    first += first_share * (slope - first)
    second = beta2 * second + second_share * slope * slope
    value -= tl.div_rn(step_size * first, tl.sqrt_rn(second) / root_of_correction + eps)

    tl.store(firsts, first.to(exp_avg.dtype.element_ty), inside)
    tl.store(seconds, second.to(exp_avg_sq.dtype.element_ty), inside)
    if HAS_REMAINDERS:
        bits = value.to(tl.int32, bitcast=True)
        bits = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC00000, bits)  # a NaN may carry
        high = ((bits + 0x8000) >> 16).to(tl.int16)
        tl.store(masters, bits.to(tl.int16), inside)
        tl.store(weights, high.to(tl.bfloat16, bitcast=True), inside)
    else:
        if master is not None:
            tl.store(masters, value, inside)
        tl.store(weights, value.to(weight.dtype.element_ty), inside)


_launch = Launcher(adam_kernel)


def adam(like: Tensor, lists: Sequence[list[Tensor]], settings: AdamSettings) -> bool:
    lengths = [tensor.numel() for tensor in lists[0]]
    *first_blocks, blocks = itertools.accumulate((-(-n // _BLOCK) for n in lengths), initial=0)
    addresses = ([tensor.data_ptr() for tensor in tensors] for tensors in lists)
    table = torch.tensor([first_blocks, lengths, *addresses], dtype=torch.int64, device="cpu")
    master = lists[4][0] if len(lists) > 4 else None
    lr, beta1, beta2, eps, decay, decouples, step, *_ = settings
    numbers = (
        *(lr / (1 - beta1**step), math.sqrt(1 - beta2**step), 1 - beta1, beta2, 1 - beta2, eps),
        decay * lr if decouples else decay,
    )
    has_remainders = master is not None and master.dtype == torch.int16
    pointers = upload(table, like), *(tensors[0] for tensors in lists[:4]), master
    values = len(lengths), *map(float, numbers), decouples, has_remainders, _BLOCK
    _launch((blocks, 1), pointers, values, warps=8)
    return True

"""Implements each kernel in plain PyTorch: the CPU path, the fallback, and Triton's oracle."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch import kernel_calls
from .types import Activation, Fitted, Norm, Quantize

aten = torch.ops.aten
_QUICK_GELU_SLOPE = 1.702


def amax(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).float()


def cast(x: Tensor, quantize: Quantize, transposed: bool = False) -> tuple[Tensor, Tensor | None]:
    if quantize.amax is not None:
        quantize.amax.copy_(torch.maximum(quantize.amax, amax(x)))
    largest = torch.finfo(quantize.dtype).max
    # A 1-D scale promotes the product to float32. Torch's casts do not all saturate.
    scaled = (x * quantize.scale.reshape(1)).clamp_(-largest, largest)
    data = scaled.to(quantize.dtype, memory_format=torch.contiguous_format)
    return data, transpose(data) if transposed else None


def cast_transposed(x: Tensor, quantize: Quantize) -> Tensor:
    return transpose(cast(x, quantize)[0])


def fitting_scale(amax: Tensor, largest: float, otherwise: Tensor | float) -> Tensor:
    """Returns the scale that takes ``amax`` to ``largest``, where amax is positive and finite."""
    scale = amax.reciprocal().mul_(largest).clamp_(max=2.0**126)  # its reciprocal stays normal
    return torch.where((amax > 0) & (scale > 0), scale, otherwise)


def cast_to_fit(
    x: Tensor, amax: Tensor, dtype: torch.dtype, power_of_two: bool, transposed: bool
) -> Fitted:
    scale = fitting_scale(amax, torch.finfo(dtype).max, otherwise=1.0)
    if power_of_two:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    data, flipped = cast(x, Quantize(dtype, scale), transposed)
    return Fitted(data, scale.reciprocal(), scale, flipped)


def transpose(data: Tensor) -> Tensor:
    return data.view(torch.uint8).t().contiguous().view(data.dtype)


def _quantized(x: Tensor, quantize: Quantize | None) -> Tensor:
    return x if quantize is None else cast(x, quantize)[0]


def _apply(function: str, x: Tensor) -> Tensor:
    if function == "gelu":
        return F.gelu(x, approximate="tanh")
    if function == "silu":
        return F.silu(x)
    if function == "qgelu":
        return (x * _QUICK_GELU_SLOPE).sigmoid_().mul_(x)
    return x.relu() if function == "relu" else x.relu().square_()


def _differentiate(function: str, grad: Tensor, x: Tensor, out: Tensor) -> None:
    if function == "gelu":
        aten.gelu_backward.grad_input(grad, x, approximate="tanh", grad_input=out)
    elif function == "silu":
        aten.silu_backward.grad_input(grad, x, grad_input=out)
    elif function == "qgelu":  # it is silu(k x) / k
        aten.silu_backward.grad_input(grad, x * _QUICK_GELU_SLOPE, grad_input=out)
    elif function == "relu":
        aten.threshold_backward.grad_input(grad, x, 0, grad_input=out)
    else:
        torch.mul(grad, x.relu().mul_(2), out=out)


def activation(x: Tensor, kind: Activation, quantize: Quantize | None) -> Tensor:
    if not kind.gated:
        return _quantized(_apply(kind.function, x), quantize)
    gate, up = x.chunk(2, -1)
    return _quantized(_apply(kind.function, gate).mul_(up), quantize)


def activation_backward(
    dy: Tensor, x: Tensor, kind: Activation, quantize: Quantize | None, bias_grad: bool
) -> tuple[Tensor, Tensor | None]:
    dx = torch.empty_like(x)
    if kind.gated:
        (gate, up), (dgate, dup) = x.chunk(2, -1), dx.chunk(2, -1)
        _differentiate(kind.function, torch.mul(dy, up, out=dgate), gate, dgate)
        torch.mul(_apply(kind.function, gate), dy, out=dup)
    else:
        _differentiate(kind.function, dy, x, dx)
    return _quantized(dx, quantize), dx.sum(0) if bias_grad else None


def _gain(gamma: Tensor, kind: Norm) -> Tensor:
    """Returns what the norm multiplies by.

    A zero-centred gamma is widened first: in 16 bits, adding one would round most of it away.
    """
    return _wide(gamma) + 1 if kind.zero_centered_gamma else gamma


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns ``x.to(dtype)``, at a fraction of the host's time when there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def _norm_dtype(x: Tensor, gain: Tensor) -> torch.dtype:
    """Returns the dtype to normalise in.

    Only CUDA's kernels keep the statistics of a 16-bit input in float32.
    """
    return gain.dtype if x.is_cuda else torch.promote_types(gain.dtype, torch.float32)


def norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None, kind: Norm, quantize: Quantize | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    gain = _gain(gamma, kind)
    dtype = _norm_dtype(x, gain)
    values, gain = _as(x, dtype), _as(gain, dtype)
    mean = None
    if not kind.rms:
        shift = None if beta is None else _as(beta, dtype)
        y, mean, rstd = torch.native_layer_norm(values, gain.shape, gain, shift, kind.eps)
    elif x.is_cuda:
        y, rstd = kernel_calls.fused_rms_norm(values, gain, kind.eps)
    else:
        rstd = values.square().mean(-1, keepdim=True).add_(kind.eps).rsqrt_()
        y = (values * rstd).mul_(gain)
    return _quantized(_as(y, x.dtype), quantize), mean, rstd


def norm_backward(
    dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor | None, rstd: Tensor, kind: Norm
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of x, gamma and beta. Torch's kernels serve on CUDA too."""
    gain = _gain(gamma, kind)
    dtype = _norm_dtype(x, gain)
    grad, values, gain = _as(dy, dtype).contiguous(), _as(x, dtype), _as(gain, dtype)
    dbeta = None
    if not kind.rms:  # the kernel reads only the shape of its bias
        dx, dgamma, dbeta = aten.native_layer_norm_backward.default(
            grad, values, gain.shape, mean, rstd, gain, gain, [True] * 3
        )
    elif x.is_cuda:
        dx, dgamma = kernel_calls.fused_rms_norm_backward(grad, values, rstd, gain, [True] * 2)
    else:
        unit, scaled = values * rstd, grad * gain
        dgamma = (grad * unit).sum(0)
        dx = scaled.addcmul_(unit, (scaled * unit).mean(-1, keepdim=True), value=-1).mul_(rstd)
    return _as(dx, x.dtype), dgamma, dbeta


def _swap_pairs(x: Tensor, interleaved: bool) -> Tensor:
    """Turns each pair (a, b) into (-b, a)."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rope(x: Tensor, angles: Tensor, interleaved: bool, backward: bool) -> Tensor:
    turned, rest = _wide(x[..., : angles.size(-1)]), x[..., angles.size(-1) :]
    cos, sin = angles.cos(), angles.sin()
    if backward:
        result = turned * cos - _swap_pairs(turned * sin, interleaved)
    else:
        result = turned * cos + _swap_pairs(turned, interleaved) * sin
    result = result.to(x.dtype)
    return torch.cat((result, rest), -1) if rest.numel() else result.contiguous()


def inverse_of(places: Tensor, count: int) -> Tensor:
    """Returns where each number below ``count`` is in the flattened ``places``, or else -1."""
    flat = places.flatten().long()
    flat = flat.where((flat >= 0) & (flat < count), count)  # one more element takes all the others
    positions = torch.arange(len(flat), dtype=torch.int32, device=flat.device)
    return positions.new_full([count + 1], -1).scatter_(0, flat, positions)[:count]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def gather_rows(x: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    rows = x.index_select(0, index.clamp(min=0))
    if weights is not None:
        rows.mul_(_widened(weights)[:, None])
    return rows.masked_fill_(index[:, None] < 0, 0)


def sum_rows(x: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """Sums the rows with ``embedding_bag``, which unlike ``index_add`` has one order everywhere."""
    count, choices = places.shape
    slots = inverse_of(places, len(x))
    # The rows that belong nowhere go to one more bag.
    bags, order = (slots // choices).where(slots >= 0, count).sort(stable=True)
    starts = torch.searchsorted(bags, torch.arange(count + 1, dtype=bags.dtype, device=x.device))
    rows = x if weights is None else _widened(x)
    factors = None if weights is None else weights[order].to(rows.dtype)
    sums = F.embedding_bag(order, rows, starts, mode="sum", per_sample_weights=factors)
    return sums[:count].to(x.dtype, copy=True)


def row_dots(x: Tensor, index: Tensor, other: Tensor) -> Tensor:
    dots = _widened(x.index_select(0, index.clamp(min=0))).mul_(other).sum(1)
    return dots.masked_fill_(index < 0, 0)

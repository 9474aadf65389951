"""Takes a step of Adam on many tensors at once, in float32 whatever their dtypes.

Torch's fused kernel steps tensors that are all float32. Others go to a Triton kernel, or to its
twin, which gives torch's kernel float32 copies of a part of them at a time.

Note [Remainders]
A float32 master's bits are its bfloat16 weight's, shifted up by 16, plus a signed 16-bit remainder.
So the weight is the nearest to the master, and a tie goes away from zero. A weight that the program
has since set to zero ignores a negative remainder, which would make it NaN.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from . import try_triton
from .types import AdamSettings

# The twin's copies take at most twice the weights' bytes, within these bounds.
_LEAST_COPIED, _MOST_COPIED = 2**20, 2**28
_ALIGNMENT = 1024  # of a cut. The CPU may round a tensor's last few values differently.

# An operator, so that offloaded tensors come as they are needed and gradients count as unwritten.
_library = torch.library.Library("transformer_engine", "FRAGMENT")
_NAME = _library.define(
    "_fused_adam_(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] exp_avg_sqs, Tensor(d!)[] masters, *, float lr, Tensor? tensor_lr, float beta1, "
    "float beta2, float eps, float weight_decay, bool decouples, float step, Tensor? tensor_step, "
    "Tensor? grad_scale, Tensor? found_inf) -> ()"
)


@torch.no_grad()
def adam(parameters: Sequence[Sequence[Tensor]], settings: AdamSettings) -> None:
    """Steps each of ``parameters``: a weight, its gradient, two moments, and perhaps a master.

    The master is in float32, or is the remainders in int16. The weight is rounded from it.
    """
    options: dict[str, Any] = settings._asdict()
    for name in ("lr", "step"):
        is_tensor = isinstance(options[name], Tensor)
        options[f"tensor_{name}"] = options[name] if is_tensor else None
        options[name] = 0.0 if is_tensor else options[name]
    kinds = collections.defaultdict(list)
    for tensors in parameters:
        if len({tensor.shape for tensor in tensors}) > 1:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ValueError(f"A weight, its gradient and its state need one shape: got {shapes}.")
        if tensors[0].numel():
            kinds[tuple((tensor.dtype, tensor.device) for tensor in tensors)].append(tensors)
    for kind, members in kinds.items():
        if len(devices := {str(device) for _, device in kind}) > 1:
            raise RuntimeError(f"A weight and its state need one device: got {sorted(devices)}.")
        lists = [*map(list, zip(*members)), []][:5]
        getattr(torch.ops.transformer_engine, _NAME)(*lists, **options)
        torch.autograd.graph.increment_version(lists[0])


def _run(*given: list[Tensor], tensor_lr: Any, tensor_step: Any, **options: Any) -> None:
    tensors = {"lr": tensor_lr, "step": tensor_step}
    settings = AdamSettings(**options | {k: v for k, v in tensors.items() if v is not None})
    lists = [[tensor.contiguous() for tensor in tensors] for tensors in given if tensors]
    is_plain = len(lists) == 4 and all(tensors[0].dtype == torch.float32 for tensors in lists)
    # A CUDA graph, which tensors among the settings are for, could not capture Triton's table.
    has_tensors = any(isinstance(value, Tensor) for value in settings)
    if is_plain and settings.grad_scale is None:
        _torchs_kernel(lists, settings)
    elif has_tensors or try_triton("adam", (lists[0][0], lists, settings)) is None:
        reference_adam(lists, settings)
    for place, copies in enumerate(lists):
        for tensor, copy in zip(given[place], copies):
            if copy is not tensor and place != 1:
                tensor.copy_(copy)


_library.impl(_NAME, _run, "CompositeExplicitAutograd")


def _torchs_kernel(lists: Sequence[list[Tensor]], settings: AdamSettings) -> None:
    def on_device(value: Any) -> Any:
        if value is None or isinstance(value, Tensor):
            return value if value is None else value.to(like.device, torch.float32).reshape(())
        return like.new_full((), value)

    like, lr = lists[0][0], settings.lr
    (private.fused_adamw if settings.decouples else private.fused_adam)(
        *lists,
        [],
        [on_device(settings.step)] * len(lists[0]),
        lr=on_device(lr) if isinstance(lr, Tensor) and not lr.is_cpu else float(lr),
        beta1=settings.beta1,
        beta2=settings.beta2,
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=on_device(settings.grad_scale),
        found_inf=on_device(settings.found_inf),
    )


def reference_adam(lists: Sequence[list[Tensor]], settings: AdamSettings) -> None:
    """This is the Triton kernel's twin. Each list has contiguous tensors of one dtype."""
    # The gradients, and each of the others that is narrow. Remainders take two to work in.
    masters = lists[4] if len(lists) > 4 else lists[0]
    dtypes = [tensors[0].dtype for tensors in (lists[2], lists[3], masters)]
    copies = 1 + sum(dtype != torch.float32 for dtype in dtypes) + (torch.int16 in dtypes)
    nbytes = min(max(2 * sum(weight.nbytes for weight in lists[0]), _LEAST_COPIED), _MOST_COPIED)
    for batch in _batches(lists, math.ceil(nbytes / (4 * copies) / _ALIGNMENT) * _ALIGNMENT):
        _step_copies(batch, settings)


def _batches(lists: Sequence[list[Tensor]], most: int) -> Iterator[list[list[Tensor]]]:
    """Yields lists of flat pieces, with no more than ``most`` values in each list."""
    pieces: list[tuple[Tensor, ...]] = []
    count = 0
    for tensors in zip(*lists):
        for piece in zip(*(tensor.view(-1).split(most) for tensor in tensors)):
            if count + len(piece[0]) > most:
                yield [*map(list, zip(*pieces))]
                pieces, count = [], 0
            pieces.append(piece)
            count += len(piece[0])
    yield [*map(list, zip(*pieces))]


def _step_copies(batch: list[list[Tensor]], settings: AdamSettings) -> None:
    weights, gradients, exp_avgs, exp_avg_sqs, *rest = batch
    sizes = [len(weight) for weight in weights]

    def joined(tensors: list[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        whole = tensors[0].new_empty(sum(sizes), dtype=dtype)
        private.copy_each(whole.split(sizes), tensors)
        return whole

    def widened(tensors: list[Tensor], must_copy: bool = False) -> list[Tensor]:
        is_ready = tensors[0].dtype == torch.float32 and not must_copy
        return tensors if is_ready else list(joined(tensors).split(sizes))

    remainders = rest[0] if rest and rest[0][0].dtype == torch.int16 else None
    if remainders is not None:  # see Note [Remainders]
        whole, low = joined(weights), joined(remainders, torch.int16)
        whole.view(torch.int32).add_(low.masked_fill_((whole == 0) & (low < 0), 0))
        masters = list(whole.split(sizes))
    else:
        masters = rest[0] if rest else widened(weights)
    moments = widened(exp_avgs), widened(exp_avg_sqs)
    gradients = widened(gradients, must_copy=settings.grad_scale is not None)  # which is written
    _torchs_kernel([masters, gradients, *moments], settings)
    results = [(weights, masters), (exp_avgs, moments[0]), (exp_avg_sqs, moments[1])]
    if remainders is not None:
        bits = whole.masked_fill_(whole.isnan(), math.nan).view(torch.int32)  # none that carries
        private.copy_each(remainders, low.copy_(bits).split(sizes))
        high = low.copy_(bits.add_(0x8000).bitwise_right_shift_(16)).view(torch.bfloat16)
        results[0] = weights, list(high.split(sizes))
    for targets, sources in results:
        if targets is not sources:
            private.copy_each(targets, sources)

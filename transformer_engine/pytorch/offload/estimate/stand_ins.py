"""Lets a whole model run on fake CPU tensors as it would on a GPU, where it looks at values too."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....common.sizes import KIB, MIB
from ..._torch import dispatch, fake_calls, private
from ..._torch.compiler import never_compiled
from ..platform.views import tensors_in
from ..profiling.fake_pass import Fakes
from ..recompute.operators import Operator, operator_for

CPU = torch.device("cpu")
_LARGEST_REAL_INDICES, _LARGEST_REAL_FLOATS = 64 * MIB, KIB
_CHOOSING = {"topk", "argmax", "argmin", "max", "min", "multinomial"}


class TooLong(ValueError):
    """The sequence is longer than the model takes, or than can be traced."""


@contextlib.contextmanager
def as_on_a_gpu(autocast: torch.dtype | None, like: Tensor) -> Iterator[None]:
    """Nothing inside takes much memory, or changes the state of the program's random numbers.

    ``like`` is one of the fake tensors that will be used there.
    """
    was_on = torch.is_autocast_enabled("cuda")
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        CPU,
        torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        try:
            torch.set_autocast_enabled("cuda", autocast is not None)  # which libraries ask about
            with fake_calls.fake_tensors(like), _SmallValues(), _GpuKernels():
                yield
        finally:
            torch.set_autocast_enabled("cuda", was_on)


class _SmallValues(dispatch.OperatorMode):
    """Gives indices, masks and single numbers real values, since models branch on those.

    Where they would come from a fake tensor they are made up: choices are spread evenly, as a good
    router's are, and all else is zero or false.
    """

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = private.tree_map_only(Tensor, _off_the_meta_device, (args, kwargs or {}))
        operator = operator_for(overload)
        if overload.namespace == "prim":  # a fake tensor's own questions
            return overload(*args, **kwargs)
        if any(map(fake_calls.is_fake, tensors_in((args, kwargs)))):
            return self._with_fakes(operator, args, kwargs)
        if not (operator.is_view or operator.writes or operator.is_shaped_by_values):
            with contextlib.suppress(RuntimeError):  # as for a mask among the indices
                if not all(map(_may_be_real, tensors_in(result := overload(*args, **kwargs)))):
                    return result
        with private.no_dispatch_modes():
            return overload(*args, **kwargs)

    def _with_fakes(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        overload = operator.overload
        if operator.name == "local_scalar_dense":
            return 0.0 if args[0].is_floating_point() else 0
        if operator.is_in_place and not fake_calls.is_fake(args[0]):
            return args[0]
        if operator.name == "embedding" and not fake_calls.is_fake(args[1]):
            _check_rows(len(args[0]), args[1])
        if overload is torch.ops.aten.index.Tensor:
            args = args[0], [each for index in args[1] for each in _without_a_mask(index)]
        result = overload(*args, **kwargs)
        if operator.is_view or operator.writes:
            return result
        choices = _count_choices(args) if operator.name in _CHOOSING else 1

        def made_up(fake: Tensor) -> Tensor:
            if fake.is_floating_point() or not _may_be_real(fake):
                return fake
            with private.no_dispatch_modes():
                return (torch.arange(fake.numel()) % choices).to(fake.dtype).view(fake.shape)

        return private.tree_map_only(Tensor, made_up, result)


def _off_the_meta_device(tensor: Tensor) -> Tensor:
    """Takes a tensor that is neither a parameter nor a buffer, but lies in an attribute."""
    return Fakes(CPU)(tensor) if not fake_calls.is_fake(tensor) and tensor.is_meta else tensor


def _may_be_real(tensor: Tensor) -> bool:
    is_data = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.uint8
    return tensor.nbytes <= (_LARGEST_REAL_FLOATS if is_data else _LARGEST_REAL_INDICES)


def _count_choices(args: Any) -> int:
    return args[0].size(-1) if args[0].dim() else 1


def _without_a_mask(index: Tensor | None) -> tuple[Tensor | None, ...]:
    if index is None or index.dtype != torch.bool or fake_calls.is_fake(index):
        return (index,)
    with private.no_dispatch_modes():
        return index.nonzero(as_tuple=True)


def _check_rows(rows: int, indices: Tensor) -> None:
    with private.no_dispatch_modes():
        if indices.numel() and indices.max() >= rows:
            raise TooLong(f"The model has embeddings for only {rows} positions. Give fewer tokens.")


class _GpuKernels(TorchFunctionMode):
    """Keeps the CPU from taking ways that need more memory than a GPU's kernels do."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _STAND_INS.get(function, function)(*args, **(kwargs or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Only on the CPU do dropout, a trained bias or narrow values need the whole score matrix."""
    mask, width = None if attn_mask is None else attn_mask.detach(), value.size(-1)
    if width < query.size(-1):
        value = F.pad(value, (0, query.size(-1) - width))
    result = F.scaled_dot_product_attention(query, key, value, mask, 0, is_causal, **options)
    return result if result.size(-1) == width else result[..., :width]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """No mode hears of the calls inside this one, so its dropout is turned off here."""
    call = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs)
    call.arguments["dropout_p"] = 0
    return F.multi_head_attention_forward(*call.args, **call.kwargs)


_STAND_INS: dict[Any, Any] = {
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
    F.dropout: _dropout,
}

"""Records an opaque call as one operation on rows. See Note [Opaque calls].

Such a call may read state that nobody here knows of, and tiles run later than the model asked. So
it is also run on a few fixed tokens, whose results have to be the same before each run of tiles.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import dispatch, kernel_settings
from ..opaque.call import Arguments, OpaqueCall
from ..opaque.operands import random_like
from ..opaque.trial import Verdict, is_rows, verdict_on
from ..platform.views import tensors_in
from ..tensors.checksums import Expected, checksum_under, too_late
from . import tracing
from .graph import Op, RowValue
from .host import Host
from .rules import NotByRows, Tracer

_FIXED_TOKENS = 2  # kernels may take a single one for generation, and go another way


def is_opaque(function: Any, args: Any, kwargs: Any, ours: type) -> bool:
    """Returns whether it is a custom operator, or one of torch's functions on a subclass."""
    if dispatch.is_custom_operator(function):
        return True
    is_foreign = (
        type(each) not in (Tensor, nn.Parameter) and not isinstance(each, ours)
        for each in tensors_in((args, kwargs))
    )
    return any(is_foreign) and tracing.may_be_traced(function, kwargs)


def trace(function: Any, host: Host, /, *args: Any, **kwargs: Any) -> Any:
    """Calls ``function`` on tracers, if a trial shows that it treats each row alone."""
    tensors: list[Tensor] = []
    call = OpaqueCall(function, Arguments((args, kwargs), tensors, Tracer))
    first = next(each for each in tensors if isinstance(each, Tracer))
    leading = first.shape[:-1]
    if any(isinstance(each, Tracer) and not is_rows(each, leading) for each in tensors):
        raise NotByRows
    by_rows = [is_rows(each, leading) for each in tensors]
    contents = [each.content if isinstance(each, Tracer) else each for each in tensors]
    trains = [each.requires_grad and torch.is_grad_enabled() for each in contents]
    verdict = verdict_on(call, tensors, trains, leading, host.device)
    trains_weights = any(is_trained and not is_cut for is_trained, is_cut in zip(trains, by_rows))
    if not verdict.is_by_rows or (trains_weights and len(verdict.results) > 1):
        raise NotByRows
    on_tiles = _OnTiles(call, verdict, by_rows, leading)
    results = first.rules.apply_opaque(on_tiles, tensors)
    assert isinstance(results[0].content, RowValue)
    op = results[0].content.op
    op.name = call.name
    op.saves = list(op.inputs), list(verdict.saved_results)
    op.is_linear = verdict.is_linear
    op.check = _FixedTokens(op, on_tiles, host, tensors).check
    return tuple(results) if verdict.is_a_tuple else results[0]


class _OnTiles:
    """Gives the call its tiles with as many dimensions as the model gave it."""

    def __init__(
        self, call: OpaqueCall, verdict: Verdict, by_rows: Sequence[bool], leading: torch.Size
    ) -> None:
        self._call, self._verdict, self._by_rows, self._leading = call, verdict, by_rows, leading

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        rows = operands[self._by_rows.index(True)]
        given, count = rows.shape[:-1], math.prod(rows.shape[:-1])
        if not count:
            return [rows.new_empty(0, width, dtype=dtype) for width, dtype in self._verdict.results]
        is_whole = count == self._leading.numel()
        leading = self._leading if is_whole else (*[1] * (len(self._leading) - 1), count)
        is_copied = self._verdict.reuses_memory and torch.is_grad_enabled()

        def prepared(tile: Tensor) -> Tensor:
            return (tile.clone() if is_copied else tile).reshape(*leading, -1)

        results = self._call(
            *(prepared(t) if is_cut else t for t, is_cut in zip(operands, self._by_rows))
        )
        for result in results if is_copied else ():
            if result.requires_grad:
                result.register_hook(Tensor.clone)
        return [result.view(*given, -1) for result in results]


class _FixedTokens:
    """Holds the checksums of what a call gave for some tokens, when the model made it."""

    def __init__(self, op: Op, call: _OnTiles, host: Host, tensors: Sequence[Tensor]) -> None:
        self._call, self._inputs, self._settings, self._host = call, op.inputs, op.settings, host
        self._error = too_late(op.name)
        self._expected = Expected(self._checksum(tensors), host.device.stream())

    def check(self, *weights: Tensor | None) -> None:
        self._host.checks.compare(self._error, self._expected, self._checksum(weights))

    def _checksum(self, tensors: Sequence[Tensor | None]) -> Tensor:
        def run() -> Tensor:
            operands: Any = [
                random_like(inp, (_FIXED_TOKENS, inp.width), place) if inp.by_rows else tensor
                for place, (inp, tensor) in enumerate(zip(self._inputs, tensors))
            ]
            return torch.cat(list(map(checksum_under, self._call(*operands))))

        return kernel_settings.run_under(self._settings, dispatch.as_kernels, run)

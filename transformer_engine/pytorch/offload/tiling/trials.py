"""Finds out whether tiles give the bits of the whole, and which length and settings do.

Note [Trials]
A library picks its kernel, and the order of its sums, by the shapes that it is given. So each
operation is tried once for each shape: on random operands, since real ones such as an adapter's
first zeros would agree by luck. Its tiles are compared with the whole, or with the largest block
that fits. Agreement with a block is evidence, and not proof.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._torch import autograd_state, dispatch, kernel_settings, private
from ..opaque.operands import are_close, is_same, random_like
from ..platform.notices import Notices, Topic
from ..recompute.operators import results_of
from .graph import Form, Input, Op

_MOST_LENGTHS = 4  # of a selection's tiles. Past that, each is rounded down to a power of two.


class MixesRows(Exception):
    """An opaque call's tiles differ from the whole by more than rounding."""


class RandomTensor(NamedTuple):
    """Describes one random tensor of a trial."""

    shape: tuple[int, ...]  # with -1 for the dimension that is cut, if it has that
    dtype: torch.dtype
    device: torch.device
    is_transposed: bool = False

    @classmethod
    def like(cls, inp: Input) -> "RandomTensor":
        shape = (-1, inp.width) if inp.by_rows else tuple(inp.shape)
        return cls(shape, inp.dtype, inp.device, inp.is_transposed)

    def nbytes(self, length: int) -> int:
        return self.size(length).numel() * self.dtype.itemsize

    def size(self, length: int) -> torch.Size:
        return torch.Size([length if size < 0 else size for size in self.shape])


class Trial(NamedTuple):
    """Describes a function, and the pieces that it is run on in place of the whole."""

    name: str
    function: Callable[..., Sequence[Tensor]]
    operands: tuple[RandomTensor, ...]
    results: tuple[RandomTensor, ...]
    total: int
    lengths: tuple[int, ...]  # of the pieces, in order
    copies: float = 1  # of its operands and results, that it works in
    is_opaque: bool = False  # so only a short trial has said that it treats each row alone

    def nbytes(self, block: int) -> int:
        """Returns the memory that comparing a block with its pieces takes."""
        tensors, piece = (*self.operands, *self.results), max(self.lengths)
        cut = [each for each in tensors if -1 in each.shape]
        fixed = sum(each.nbytes(0) for each in tensors if each not in cut)
        fixed += sum(each.nbytes(piece) for each in self.results)  # to compare them
        return fixed + int(self.copies * sum(each.nbytes(block + piece) for each in cut))

    def pieces(self, block: int) -> list[slice]:
        """Returns as many pieces in a row as the block has, and one of each other length."""
        found, start = [], 0
        for length in self.lengths:
            if start + length <= block:
                found.append(slice(start, start + length))
            start += length
        others = set(self.lengths) - {piece.stop - piece.start for piece in found}
        return [*found, *(slice(0, length) for length in others)]


class Room(Protocol):
    def for_a_trial(self, wanted: int, least: int) -> contextlib.AbstractContextManager[int]:
        """Gives the bytes that a trial may take, which do not count as working memory."""

    def trim(self) -> None:
        """Lets the CPU's allocator give freed memory back."""


class Trials:
    """Owns the verdicts on one model's tiles, and so whether its results are exact."""

    def __init__(self, notices: Notices) -> None:
        self.are_exact = True
        self._notices = notices
        # By all that decides the kernels: the verdict on each block that has been tried.
        self._verdicts: dict[Hashable, dict[int, bool]] = {}
        self._settled: dict[Hashable, bool | None] = {}  # the same, with the whole's length

    def first_failure(self, trials: Sequence[Trial], settings: list[Any], room: Room) -> str | None:
        """Returns what is wrong with running the pieces under ``settings``, if anything is."""
        for trial in trials:
            kernels = *trial[:1], *trial[2:4], frozenset(trial.lengths), torch.get_num_threads()
            key = kernels, tuple(settings), tuple(kernel_settings.current())
            if (key, trial.total) not in self._settled:
                verdicts = self._verdicts.setdefault(key, {})
                self._settled[key, trial.total] = _verdict(trial, settings, room, verdicts)
            if (agrees := self._settled[key, trial.total]) is None:
                return f"there was no room to try the tiles of {trial.name} against more rows"
            if not agrees:
                return f"{trial.name} gives a tile other bits than the whole"
        return None

    def record_inexact(self, reason: str | None) -> None:
        """Records that bits may differ, with a warning unless the user has allowed that."""
        self.are_exact = False
        if reason is not None:
            self._notices.warn(
                Topic.INEXACT,
                f"Results may differ in their last bits from a run with no memory_budget, because "
                f"{reason}. Only the rounding differs, and training goes on. With exact=False "
                "there is no trial and no warning.",
            )


def _verdict(trial: Trial, settings: list[Any], room: Room, known: dict[int, bool]) -> bool | None:
    least = min(trial.total, 2 * max(trial.lengths))
    blocks = [trial.total, *(1 << n for n in reversed(range(trial.total.bit_length())))]
    blocks = [block for block in blocks if block >= least] + [least]
    with room.for_a_trial(trial.nbytes(trial.total), trial.nbytes(least)) as available:
        for block in [block for block in blocks if trial.nbytes(block) <= available]:
            if block < trial.total and (tried := [n for n in known if block <= n <= trial.total]):
                return known[max(tried)]
            with contextlib.suppress(torch.OutOfMemoryError):
                known[block] = _agrees(trial, block, settings, room)
                return known[block]
    return None


def _agrees(trial: Trial, block: int, settings: list[Any], room: Room) -> bool:
    def agrees_in(piece: slice) -> bool:
        room.trim()
        cut = [_cut(*pair, piece) for pair in zip(operands, trial.operands)]
        try:
            found = kernel_settings.run_under(settings, trial.function, *cut)
        except RuntimeError as error:
            if type(error) is not RuntimeError or settings == kernel_settings.current():
                raise
            return False  # this library does not have such a setting
        expected = [_cut(*pair, piece) for pair in zip(whole, trial.results)]
        dtypes = [each.dtype for each in (*trial.operands, *trial.results)]
        if trial.is_opaque and not all(are_close(*pair, dtypes) for pair in zip(found, expected)):
            raise MixesRows
        return all(map(is_same, found, expected))

    with private.without_autocast(), torch.no_grad():
        operands = list(_random(trial.operands, block))
        whole = trial.function(*operands)
        return all(map(agrees_in, trial.pieces(block)))


def _cut(tensor: Tensor, like: RandomTensor, piece: slice) -> Tensor:
    if -1 not in like.shape:
        return tensor
    part = tensor.narrow(like.shape.index(-1), piece.start, piece.stop - piece.start)
    return part if like.is_transposed else part.contiguous()


def _random(operands: Sequence[RandomTensor], length: int) -> Iterator[Tensor]:
    for seed, operand in enumerate(operands):
        tensor = random_like(
            operand, operand.size(length)[:: -1 if operand.is_transposed else 1], seed
        )
        yield tensor.t() if operand.is_transposed else tensor


# The trials of operations


def of_rows(op: Op, lengths: Sequence[int], has_backward: bool) -> list[Trial]:
    """Returns the trials of running ``op`` on tiles of these ``lengths``."""
    total = op.rows.count
    if len(set(lengths)) > _MOST_LENGTHS:  # as under a mask, which changes with each batch
        total, *lengths = (1 << max(1, n).bit_length() - 1 for n in (total, *lengths))
    lengths = tuple(filter(None, lengths))
    if op.form in (Form.VIEW, Form.SELECTION) or lengths in ((), (total,)):
        return []
    operands = tuple(map(RandomTensor.like, op.inputs))
    results = tuple(RandomTensor((-1, width), dtype, op.device) for width, dtype in op.results)
    forward = Trial(op.name, functools.partial(_forward, op), operands, results, total, lengths)
    places = [i for i, inp in enumerate(op.inputs) if inp.by_rows and inp.requires_grad]
    if op.form is not Form.GEMM:
        forward = forward._replace(copies=op.working_copies, is_opaque=op.check is not None)
    if not (has_backward and places):
        return [forward]
    name, gradients = f"the gradient of {op.name}", tuple(operands[place] for place in places)
    if op.form is Form.GEMM:
        factors = results[0], operands[1]
        return [forward, Trial(name, _gemm_gradient, factors, gradients, total, lengths)]
    function = functools.partial(_gradients, op, places)
    given = *operands, *results
    return [
        forward,
        forward._replace(name=name, function=function, operands=given, results=gradients),
    ]


def _forward(op: Op, *operands: Tensor) -> Sequence[Tensor]:
    return results_of(dispatch.as_kernels(op.function, *operands))


def _gemm_gradient(gradient: Tensor, matrix: Tensor) -> list[Tensor]:
    return [gradient.mm(matrix.t())]


def _gradients(op: Op, places: Sequence[int], *tensors: Tensor) -> list[Tensor]:
    operands = [tensor.detach() for tensor in tensors[: len(op.inputs)]]
    leaves = [operands[place].requires_grad_() for place in places]
    with torch.enable_grad():
        results = results_of(op.function(*operands))
    pairs = [pair for pair in zip(results, tensors[len(op.inputs) :]) if pair[0].requires_grad]
    found = autograd_state.gradients([y for y, _ in pairs], [dy for _, dy in pairs], leaves)
    return [torch.zeros_like(x) if each is None else each for each, x in zip(found, leaves)]

"""Finds out what an opaque call does, by running it on random tokens. See Note [Opaque calls].

The operands are copies, so a call that writes them is found out and does no harm. Some tokens are
made far larger than the rest, since a kernel may treat all tokens otherwise once one is an outlier.
"""

import contextlib
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import autograd_state, private, saved_hooks
from ..._torch.transforms import unobserved
from ..platform.device import Device
from ..platform.notices import log
from ..tensors.checksums import checksum_under
from .call import Arguments, CannotRepeat, OpaqueCall, linearized
from .guard import OperatorGuard
from .operands import are_close, is_same, random_like
from .python_state import PythonState

_TOKENS = 128
_OUTLIER = 64  # times the usual size
_REMEMBERED = 256  # verdicts on one function, whose constants may change with every call


class Verdict(NamedTuple):
    """What a trial has shown of a call."""

    repeats: bool = False  # it gives the same bits each time, and changes nothing
    is_by_rows: bool = False  # it also treats each token alone, in forward and in backward
    results: Sequence[tuple[int, torch.dtype]] = ()  # the width and dtype of each
    is_a_tuple: bool = False
    saved_results: Sequence[int] = ()
    reuses_memory: bool = False  # its backward writes over its inputs or the incoming gradient
    is_linear: bool = False  # its graph holds nothing of its one input, so serves any other too


_verdicts: weakref.WeakKeyDictionary[Any, dict[Hashable, Verdict]] = weakref.WeakKeyDictionary()


def is_rows(tensor: Tensor, leading: Sequence[int]) -> bool:
    """Returns whether it has one vector for each token, and so is no weight."""
    return tensor.dim() > 1 and tensor.shape[:-1] == leading


@unobserved
def verdict_on(
    call: OpaqueCall,
    tensors: Sequence[Tensor],
    trains: Sequence[bool],
    leading: torch.Size,
    device: Device,
) -> Verdict:
    """Tries the call, unless one like it has been. It reads only the shapes of its tokens.

    ``trains`` says which of the tensors get a gradient.
    """
    forms = [
        (t.shape[-1] if is_rows(t, leading) else (t.shape, t.stride()), t.dtype) for t in tensors
    ]
    rank = tuple(size > 1 for size in leading)
    key = call.arguments.signature, *forms, *trains, rank, call.autocast, device.where
    known = _verdicts.setdefault(call.function, {})
    if key not in known:
        if len(known) >= _REMEMBERED:
            known.clear()
        known[key] = _Trial(call, tensors, trains, leading, device).verdict()
    return known[key]


class _Trial:
    """Owns the random operands of one trial, and what it has found so far."""

    def __init__(
        self,
        call: OpaqueCall,
        tensors: Sequence[Tensor],
        trains: Sequence[bool],
        leading: torch.Size,
        device: Device,
    ) -> None:
        self._call, self._device, self._found = call, device, Verdict()
        self._rows = [place for place, each in enumerate(tensors) if is_rows(each, leading)]
        self._trains = trains
        sizes = [min(size, 2) for size in leading]
        longest = max(range(len(leading)), key=leading.__getitem__)
        sizes[longest] = max(2, _TOKENS * sizes[longest] // math.prod(sizes))
        self._leading, self._tensors = tuple(sizes), tensors

    def verdict(self) -> Verdict:
        before, random_state = PythonState(self._call.function), self._device.random_state()
        try:
            with torch.inference_mode(False), private.without_autocast(), torch.no_grad():
                operands = list(map(self._operand, range(len(self._tensors))))
                first = self._try_repeating(operands)
                if not torch.equal(random_state, self._device.random_state()):
                    raise CannotRepeat("it draws random numbers")
                self._found = self._found._replace(repeats=True)
                self._try_rows(operands, first)
                self._try_linearity(operands, first)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # if the call is at fault, running it for real will say so
            if not self._found.is_by_rows:
                what = "tiled" if self._found.repeats else "tiled, or recomputed whole"
                log.info(
                    "%s cannot be %s: %s", self._call.name, what, str(error).partition("\n")[0]
                )
        finally:
            self._device.set_random_state(random_state)
            if not self._found.repeats:
                before.restore()
        return self._found

    def _operand(self, place: int) -> Tensor:
        """Returns a stand-in for one tensor. Packed weights and indices keep their values."""
        tensor = self._tensors[place]
        if place in self._rows:
            return random_like(tensor, (*self._leading, tensor.size(-1)), place)
        if tensor.is_floating_point() and tensor.itemsize > 1:
            return torch.empty_like(tensor).copy_(random_like(tensor, tensor.shape, place))
        return tensor.clone()

    def _try_repeating(self, operands: list[Tensor]) -> list[Tensor]:
        self._run(operands)  # a first call may fill caches
        state = PythonState(self._call.function)
        first, second = self._run(operands), self._run(operands, has_backward=False)
        if state.has_changed:
            raise CannotRepeat("it changes the program's objects")
        if not all(map(is_same, first, second)):
            raise CannotRepeat("it gives other bits when it is run again")
        return first

    def _try_rows(self, operands: list[Tensor], first: list[Tensor]) -> None:
        if any(each.shape[:-1] != self._leading for each in first):
            raise CannotRepeat("its results have other tokens than its input")
        if not all(each.is_contiguous() for each in first[: len(self._found.results)]):
            raise CannotRepeat("its results are not contiguous")
        chosen = random_like(first[0].bool(), (*self._leading, 1), 0)
        for kept in (chosen, ~chosen):
            found = self._run(operands, lambda t, kept=kept: t.where(kept, _outliers(t)))
            if not all(is_same(a.where(kept, b), b) for a, b in zip(found, first)):
                raise CannotRepeat("one token's result depends on other tokens")

        def tile(tensor: Tensor) -> Tensor:
            later = tensor.flatten(0, -2)[_TOKENS // 3 :]
            return later[(None,) * (len(self._leading) - 1)]

        dtypes = [each.dtype for each in (*operands, *first)]
        dtypes += dict(self._call.autocast).values()
        pairs = zip(self._run(operands, tile), map(tile, first))
        if not all(are_close(*pair, dtypes) for pair in pairs):
            raise CannotRepeat("a token's result depends on its place, or on the number of tokens")
        self._found = self._found._replace(is_by_rows=True)

    def _try_linearity(self, operands: list[Tensor], first: list[Tensor]) -> None:
        if (
            self._rows != [0]
            or any(self._trains[1:])
            or len(first) != 2
            or self._found.reuses_memory
        ):
            return
        rows, weights = _outliers(operands[0]), operands[1:]
        with OperatorGuard(weights) as guard, _noting_saves() as saved:
            pull_back = linearized(self._call, rows, weights)
        incoming = random_like(first[0], first[0].shape, len(operands))
        saved.clear()
        if guard.holds_only(weights) and all(
            is_same(pull_back(incoming), first[1]) for _ in range(2)
        ):
            self._found = self._found._replace(is_linear=True)

    def _run(
        self, operands: list[Tensor], change: Any = lambda t: t, has_backward: bool = True
    ) -> list[Tensor]:
        """Returns the results, and then the tokens' gradients, with each token's ``change``."""
        given = [
            (change(each).clone() if place in self._rows else each.detach())
            for place, each in enumerate(operands)
        ]
        checksums = list(map(checksum_under, given))
        for tensor, trains in zip(given, self._trains):
            tensor.requires_grad_(trains and has_backward)
        guard = OperatorGuard(given)
        with torch.set_grad_enabled(has_backward), _noting_saves() as saved, guard:
            results = self._forward(given)
        if not all(map(_is_unwritten, given, checksums)):
            raise CannotRepeat("it writes its arguments")
        found = [result.detach().clone() for result in results]
        if outputs := [result for result in results if result.requires_grad]:
            places = [n for n, each in enumerate(results) if each.untyped_storage() in saved]
            self._found = self._found._replace(saved_results=places)
            found += self._backward(outputs, given, checksums, change, guard)
        return found

    def _forward(self, given: list[Tensor]) -> Sequence[Tensor]:
        (args, kwargs), returned = self._call.run(given)
        after: list[Tensor] = []
        is_alike = Arguments((args, kwargs), after).signature == self._signature_of(given)
        storages = [each.untyped_storage() for each in given]
        if not is_alike or [each.untyped_storage() for each in after] != storages:
            raise CannotRepeat("it changes the objects that it is given")
        results = returned if type(returned) is tuple else (returned,)
        if not all(type(each) is Tensor and each.dim() for each in results):
            raise CannotRepeat("it returns something other than ordinary tensors")
        made = [each.untyped_storage() for each in results]
        if len({*made, *storages}) < len(made) + len({*storages}):
            raise CannotRepeat("it returns a view of an argument, or of another result")
        forms = [(each.size(-1), each.dtype) for each in results]
        self._found = self._found._replace(results=forms, is_a_tuple=results is returned)
        return results

    def _signature_of(self, given: list[Tensor]) -> Hashable:
        return Arguments(self._call.arguments.build(given), []).signature

    def _backward(
        self,
        outputs: list[Tensor],
        given: list[Tensor],
        checksums: list[Tensor],
        change: Any,
        guard: OperatorGuard,
    ) -> list[Tensor]:
        incoming = [
            change(random_like(each, (*self._leading, each.size(-1)), len(given) + seed)).clone()
            if each.dim() == len(self._leading) + 1
            else torch.ones_like(each)
            for seed, each in enumerate(outputs)
        ]
        checksums = [*checksums, *map(checksum_under, incoming)]
        places = [place for place, each in enumerate(given) if each.requires_grad]
        guard.allow(incoming)
        with guard:
            found = autograd_state.gradients(outputs, incoming, [given[n] for n in places])
        is_kept = list(map(_is_unwritten, [*given, *incoming], checksums))
        if not all(is_kept[place] for place in range(len(given)) if place not in self._rows):
            raise CannotRepeat("its backward writes a weight, or a buffer")
        if not all(is_kept):
            self._found = self._found._replace(reuses_memory=True)
        return [each for n, each in zip(places, found) if n in self._rows and each is not None]


def _outliers(tensor: Tensor) -> Tensor:
    """Returns other tokens than these, and larger ones."""
    others = tensor.roll(1, -1)
    return others * -_OUTLIER if tensor.is_floating_point() and tensor.itemsize > 1 else others


def _is_unwritten(tensor: Tensor, checksum: Tensor) -> bool:
    return torch.equal(checksum_under(tensor), checksum)


@contextlib.contextmanager
def _noting_saves() -> Iterator[list[torch.UntypedStorage]]:
    """Hides what autograd saves from the engine, and lists its storages."""
    saved: list[torch.UntypedStorage] = []

    def pack(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor:
            saved.append(tensor.untyped_storage())
        return tensor if tensor.is_leaf else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(saved_hooks.PackHook(pack), lambda t: t):
        yield saved

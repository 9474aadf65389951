"""What each of torch's operators does, as far as a replay has to know, and one call of it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import autocasting, dispatch, kernel_calls, private
from ..platform.device import Device

# Their schemas do not say that the result shares its argument's memory.
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
# Each of these is part of a name. They leave their result unfilled, update state that their schemas
# do not mention, or add up in an order that varies on a GPU, where they could verify by luck.
_UNREPEATABLE = (
    *("empty", "scaled_grouped", "batch_norm", "rrelu", "_rnn", "record_stream"),
    *("index_add", "index_reduce", "index_copy", "put", "scatter", "cumsum", "hist"),
)
_UNREPEATABLE_TAGS = {
    *dispatch.VALUE_TAGS,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_bitwise,
}
_INDEX = torch.ops.aten.index.Tensor
_INDEX_COPY = torch.ops.aten.index_copy_.default
_SET = torch.ops.aten.set_.source_Tensor
_UNFILLED = {"empty", "empty_like", "new_empty"}
_FILLS = {"bernoulli_", "copy_", "fill_", "normal_", "uniform_", "zero_"}


class Operator(NamedTuple):
    """The facts about one overload."""

    overload: Any
    call: Callable[..., Any]
    name: str
    is_view: bool = False  # it makes no memory and changes none
    is_custom: bool = False  # from another library. See Note [Opaque calls].
    is_repeatable: bool = False
    is_random: bool = False  # it may draw from the default generator
    is_in_place: bool = False  # it writes its first argument, and no other
    is_fill: bool = False  # it writes that argument without reading it
    leaves_unfilled: bool = False  # its result is uninitialized memory
    writes: bool = False
    communicates: bool = False  # a collective may write any argument, whatever its schema says
    is_shaped_by_values: bool = False  # the host reads values, to return them or for a shape

    @property
    def call_as_step(self) -> Callable[..., Any]:
        """Returns the function that both forward and its replays run."""
        return functools.partial(_grouped_mm, self.call) if self.name == "grouped_mm" else self.call

    def can_repeat(self, args: Sequence[Any]) -> bool:
        """Returns whether this call can be replayed. Indexing can, unless it has a mask."""
        return self.is_repeatable or (self.overload is _INDEX and not _has_mask(args[1]))

    def sets_to_itself(self, args: Sequence[Any]) -> bool:
        """Returns whether this is ``x.set_(x)``, a parametrization's write of nothing."""
        return self.overload is _SET and args[0] is args[1]

    def reorders_into(self, args: Sequence[Any]) -> bool:
        """Returns whether this call puts as many slices into its first argument as that has.

        If that was unfilled, the index has to name each slice once, and the call is a fill.
        """
        return self.overload is _INDEX_COPY and args[2].shape == args[0].shape[args[1] :][:1]

    def reads_from_device(self, args: Sequence[Any], kwargs: dict[str, Any], returned: Any) -> bool:
        """Returns whether this call copied anything to the host."""
        if self.name in ("to_copy", "copy_"):
            source = args[1] if self.is_in_place else args[0]
            return returned.is_cpu and getattr(source, "is_cuda", False)
        if not (args and getattr(args[0], "is_cuda", False)):
            return False
        if self.name == "grouped_mm":
            return not kernel_calls.is_one_grouped_kernel(args[0].device, args[0].dtype)
        if self.overload is _INDEX:
            return _has_mask(args[1])
        return self.is_shaped_by_values and kwargs.get("output_size") is None

    def written_by(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        if self.communicates:
            written = private.tree_flatten((args, kwargs))[0]
        else:
            written = dispatch.written_arguments(self.overload, args, kwargs)
        return [argument for argument in written if isinstance(argument, Tensor)]


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _grouped_mm(call: Callable[..., Tensor], left: Tensor, right: Tensor, *rest: Any) -> Tensor:
    """Runs a grouped GEMM, and zeros what it leaves unfilled so that a replay can match it."""
    result = call(left, right, *rest)
    if left.dim() == right.dim():
        return result
    by_rows = left.dim() == 2
    past = torch.arange(result.size(0 if by_rows else 1), device=result.device) >= rest[0][-1]
    return result.masked_fill_(past[:, None] if by_rows else past, 0)


_known: dict[int, Operator] = {}  # by each overload's id, because its own hash is slow


def operator_for(overload: Any) -> Operator:
    return _known.get(id(overload)) or _known.setdefault(id(overload), _facts_of(overload))


def _facts_of(overload: Any) -> Operator:
    schema = dispatch.schema_of(overload)
    if schema is None:  # it runs a graph of its own, as flex_attention does
        return Operator(overload, overload, overload.name())
    name = schema.name
    is_builtin = schema.namespace == "aten"  # any other may run its author's Python
    is_in_place = schema.written == (0,) and name.endswith("_") and "foreach" not in name
    if is_builtin:
        may_repeat = is_in_place or not schema.written
        may_repeat &= not any(part in name for part in _UNREPEATABLE)
    else:  # verification will tell
        may_repeat = not (schema.written or schema.is_view or schema.communicates)
    return Operator(
        overload,
        schema.call,
        name.lstrip("_"),
        is_view=is_builtin and (schema.is_view or name in _UNMARKED_VIEWS),
        is_custom=not is_builtin,
        is_repeatable=may_repeat and _UNREPEATABLE_TAGS.isdisjoint(overload.tags),
        is_random=torch.Tag.nondeterministic_seeded in overload.tags or not is_builtin,
        is_in_place=is_in_place,
        is_fill=name in _FILLS,
        leaves_unfilled=is_builtin and name in _UNFILLED,
        writes=bool(schema.written) or schema.namespace == "c10d",
        communicates=schema.namespace == "c10d",
        is_shaped_by_values=not dispatch.VALUE_TAGS.isdisjoint(overload.tags),
    )


class OperatorCall:
    """An operator with all of its arguments but the tensors, and the random state that it met.

    Calling it with tensors like the first ones runs the same kernel, and draws no random number
    that the program would otherwise have got.
    """

    __slots__ = ("_call", "_device", "_keywords", "_places", "_random_state", "_values")

    def __init__(self, operator: Operator, device: Device) -> None:
        self._call = operator.call_as_step
        if operator.is_custom:
            state = autocasting.of_the_caller()
            self._call = functools.partial(autocasting.call_under, state, operator.overload)
        self._device = device
        self._random_state = device.random_state() if operator.is_random else None

    def take_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor] | None:
        """Returns the tensors, or None if there is a generator, which is its owner's to advance."""
        values = self._values = [*args, *kwargs.values()]
        self._keywords = tuple(kwargs)
        # Each tensor's index. A list of tensors also has a mask, since some items may be None.
        self._places: list[tuple[int, list[bool] | None]] = []
        tensors = []
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                tensors.append(value)
                self._places.append((place, None))
                values[place] = None
            elif type(value) is list and any(mask := [isinstance(v, Tensor) for v in value]):
                tensors += itertools.compress(value, mask)
                self._places.append((place, mask))
                values[place] = None
            elif type(value) is torch.Generator:
                return None
        return tensors

    def __call__(self, *tensors: Tensor | None) -> Sequence[Tensor]:
        values, given = self._values.copy(), iter(tensors)
        for place, mask in self._places:
            values[place] = [next(given) if has else None for has in mask] if mask else next(given)
        kwargs = {name: values.pop() for name in reversed(self._keywords)} if self._keywords else {}
        if self._random_state is None:
            return results_of(self._call(*values, **kwargs))
        present = self._device.random_state()
        try:
            self._device.set_random_state(self._random_state)
            returned = self._call(*values, **kwargs)
            self._device.set_random_state(present)
        except BaseException:  # not `finally`, since the interrupt may have come in the line above
            self._device.set_random_state(present)
            raise
        return results_of(returned)


def results_of(returned: Any) -> Sequence[Any]:
    """Returns an operator's results as a sequence. Not every item need be a tensor."""
    return returned if isinstance(returned, (tuple, list)) else (returned,)

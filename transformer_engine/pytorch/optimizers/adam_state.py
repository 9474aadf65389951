"""Makes, reads, saves and loads the state of ``FusedAdam``."""

import collections
from typing import Any

import torch
from torch import Tensor

from .._torch import optimizer_calls
from ..tensor import Float8Tensor
from ..tensor.shards import local_part, sharded_like
from . import formats
from .base import FusedOptimizer

MASTER = "master_param"
MOMENTS = "exp_avg", "exp_avg_sq"


class AdamState(FusedOptimizer):
    """The half of ``FusedAdam`` that owns its moments, its master weights and their scales.

    A tensor's own dtype says how it is read, so state that others put there works too.
    """

    master_weights: bool  # Megatron's FSDP turns it off after construction
    store_param_remainders: bool
    name_to_dtype_map: dict[str, torch.dtype]
    _scales: dict[Tensor, dict[str, Tensor]]

    @torch.no_grad()
    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Gives a parameter zero moments, and a master weight that equals it if masters are on.

        Args:
            param: One of this optimizer's parameters.
            store_param_remainders: What to do in place of the constructor's option.
        """
        for name in self._names():
            self._start(param, name, store_param_remainders)

    @torch.no_grad()
    def get_unscaled_state(
        self, param: Tensor, state_name: str, skip_unscale: bool = False
    ) -> Tensor:
        """Returns this rank's part of a state in float32, or remainders in int16.

        Args:
            param: One of this optimizer's parameters.
            state_name: ``"exp_avg"``, ``"exp_avg_sq"`` or ``"master_param"``.
            skip_unscale: Whether to leave bfloat16 as it is.
        """
        held = local_part(self.state[param][state_name])
        if held.dtype == torch.int16 or (skip_unscale and held.dtype == torch.bfloat16):
            return held
        return formats.read(held, self._scales.get(param, {}).get(state_name))

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Takes what :meth:`get_unscaled_state` gives, and rounds it to the state's dtype."""
        if state_name == "padding":  # a flag of its checkpoints that Megatron 0.16 passes on
            return None
        values, state = local_part(unscaled_state), self.state[param]
        _check_shape(param, state_name, values)
        is_remainder = state_name == MASTER and values.dtype == torch.int16
        if is_remainder and not self._can_have_remainders(param):
            return self._start(param, MASTER, False)  # the weight alone is the nearest there is
        if state_name in state and (state[state_name].dtype == torch.int16) == is_remainder:
            return self._write(param, state_name, local_part(state[state_name]), values)
        dtype = torch.int16 if is_remainder else self.name_to_dtype_map[state_name]
        return self._make(param, state_name, dtype, values)

    def _names(self) -> tuple[str, ...]:
        return (*MOMENTS, MASTER) if self.master_weights else MOMENTS

    def _can_have_remainders(self, param: Tensor) -> bool:
        is_plain = param.dtype == torch.bfloat16 and not isinstance(local_part(param), Float8Tensor)
        return is_plain and self.name_to_dtype_map[MASTER] == torch.float32

    def _dtype_for(self, param: Tensor, name: str, remainders: bool | None = None) -> torch.dtype:
        remainders = self.store_param_remainders if remainders is None else remainders
        if name == MASTER and remainders and self._can_have_remainders(param):
            return torch.int16
        return self.name_to_dtype_map[name]

    def _state_bytes(self, param: Tensor) -> int:
        """Returns what a parameter's state takes, for the plan of ``memory_budget``."""
        sizes = (self._dtype_for(param, name).itemsize for name in self._names())
        return local_part(param).numel() * sum(sizes)

    def _start(self, param: Tensor, name: str, remainders: bool | None = None) -> None:
        dtype, weight = self._dtype_for(param, name, remainders), None
        if name == MASTER and dtype != torch.int16:
            weight = local_part(param)
            weight = formats.read(weight, None) if isinstance(weight, Float8Tensor) else weight
        self._make(param, name, dtype, weight)

    def _make(self, param: Tensor, name: str, dtype: torch.dtype, values: Tensor | None) -> None:
        """Stores the tensor last, since under ``memory_budget`` it may then leave the device."""
        held = formats.zeros(local_part(param), dtype)
        self._scales.get(param, {}).pop(name, None)
        if values is not None:
            self._write(param, name, held, values)
        self.state[param][name] = sharded_like(held, param)

    def _write(self, param: Tensor, name: str, held: Tensor, values: Tensor) -> None:
        if (scale := formats.write(held, values, name == "exp_avg_sq")) is not None:
            self._scales.setdefault(param, {})[name] = scale

    # Saving and loading. Hooks of our own do it, so that the user's see the saved form.

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in float32, or int16 for remainders, whatever it is held in."""
        with self.register_state_dict_post_hook(AdamState._unscale, prepend=True):
            return super().state_dict()

    def _unscale(self: Any, saved: dict[str, Any]) -> None:
        for key, param in self._by_key(saved).items():
            state = dict(saved["state"].get(key, {}))
            for name in filter(state.__contains__, self.name_to_dtype_map):
                values = self.get_unscaled_state(param, name)
                if values is not local_part(state[name]):
                    state[name] = sharded_like(optimizer_calls.placed_copy(self, values), param)
            saved["state"] |= {key: state} if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what this class, upstream's, or torch's Adam or AdamW saved.

        Torch would round all state to the parameter's dtype, so it is given only the groups.
        """
        states: dict[Tensor, dict[str, Any]] = {}
        previous = self.state

        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            if [len(g["params"]) for g in saved["param_groups"]] != self._lengths():
                return saved  # for torch to refuse
            for key, param in self._by_key(saved).items():
                states[param] = _checked(param, saved["state"].get(key, {}))
            return {"state": {}, "param_groups": _with_counts(saved)}

        def fill(_: Any) -> None:
            for param, state in states.items():
                before = previous.get(param, {})
                for name, value in state.items():
                    if name in before and _is_same_memory(before[name], value):
                        self.state[param][name] = before[name]
                    else:
                        self.set_scaled_state(param, name, value)
                previous.pop(param, None)

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(fill, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _lengths(self) -> list[int]:
        return [len(group["params"]) for group in self.param_groups]

    def _by_key(self, saved: dict[str, Any]) -> dict[Any, Tensor]:
        pairs = zip(saved["param_groups"], self.param_groups)
        return {k: p for theirs, own in pairs for k, p in zip(theirs["params"], own["params"])}


def _checked(param: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors to load of one parameter's saved state."""
    tensors = {name: state[name] for name in (*MOMENTS, MASTER) if state.get(name) is not None}
    if others := state.keys() - {*MOMENTS, MASTER, "step"}:
        raise ValueError(
            f"FusedAdam cannot load a state with {', '.join(sorted(map(str, others)))}. Load it "
            "into the optimizer that saved it."
        )
    for name, value in tensors.items():
        _check_shape(param, name, local_part(value))
    return tensors


def _is_same_memory(held: Tensor, value: Tensor) -> bool:
    """Tells whether a checkpoint was read into the state itself, as a distributed one is."""
    held, value = local_part(held), local_part(value)
    are_plain = type(held) is type(value) is Tensor and held.device == value.device
    return held is value or (are_plain and held.dtype == value.dtype and held.is_set_to(value))


def _check_shape(param: Tensor, name: str, values: Tensor) -> None:
    if values.shape != local_part(param).shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, and its parameter "
            f"{tuple(local_part(param).shape)}. Keep the parameters in their saved order."
        )


def _with_counts(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the groups. Torch counts steps for each parameter, and a group takes the most."""
    counts = collections.defaultdict(int)
    for key, state in saved["state"].items():
        if state.get("step") is not None:
            counts[key] = int(state["step"])
    groups = []
    for group in saved["param_groups"]:
        if "step" not in group and counts:
            own = (counts[key] for key in group["params"])
            group = group | {"step": max(own, default=max(counts.values()))}
        groups.append(group)
    return groups

"""Provides Adam with master weights and with state in fewer bits."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import optimizer_calls
from .._torch.compiler import never_compiled
from ..kernels.adam import adam
from ..kernels.types import AdamSettings
from ..tensor import Float8Tensor, stepped_weights
from ..tensor.shards import is_sharded, local_part
from . import formats
from .adam_state import MASTER, AdamState
from .base import check_not_negative, loss_from
from .multi_tensor_apply import multi_tensor_adam, multi_tensor_applier

__all__ = ["FusedAdam", "multi_tensor_applier"]

_Group = dict[str, Any]
_WEIGHT_DTYPES = torch.float32, torch.float16, torch.bfloat16
_MOMENT_DTYPES = *_WEIGHT_DTYPES, torch.uint8


class FusedAdam(AdamState):
    """Takes the steps of AdamW, or of Adam, for many tensors in each kernel.

    The arithmetic is in float32, whatever the dtypes of the weights, the gradients and the state.
    Parameters may be DTensors, and may be held in FP8. Steps are counted in ``group["step"]``.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        betas: The share of each moment that a step keeps.
        eps: What is added to the denominator.
        weight_decay: The share of a weight that a step takes away, over ``lr``.
        amsgrad: Must be False.
        bias_correction: Whether to make up for the moments' start at zero.
        adam_w_mode: If False, the decay joins the gradient, as in ``torch.optim.Adam``.
        capturable: Whether ``lr`` and the count are tensors on the device, so that a CUDA graph can
            capture a step, and a ``GradScaler`` need not wait.
        master_weights: Whether to keep a wider copy of each weight, which small updates add up in.
        master_weight_dtype: float32 or float16.
        exp_avg_dtype: float32, bfloat16, float16, or uint8 for FP8.
        exp_avg_sq_dtype: The same, for the second moment.
        use_decoupled_grad: Whether to read ``param.decoupled_grad``, which may have any dtype, in
            place of ``param.grad``.
        store_param_remainders: Whether to keep only the low 16 bits of a bfloat16 weight's float32
            master. The weight is the rest, so this loses nothing.
        set_grad_none: What ``zero_grad`` does by default.
    """

    _OPTIONS = (
        *("adam_w_mode", "capturable", "master_weights", "use_decoupled_grad"),
        *("store_param_remainders", "name_to_dtype_map", "_scales"),
    )

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        self.name_to_dtype_map = {
            "exp_avg": exp_avg_dtype,
            "exp_avg_sq": exp_avg_sq_dtype,
            MASTER: master_weight_dtype,
        }
        self.adam_w_mode, self.capturable = int(adam_w_mode), capturable
        self.master_weights, self.use_decoupled_grad = master_weights, use_decoupled_grad
        is_wide = master_weights and master_weight_dtype == torch.float32
        self.store_param_remainders = store_param_remainders and is_wide
        self._scales = {}
        self._check_options(amsgrad)
        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, rates | {"bias_correction": bias_correction}, set_grad_none)

    def _check_options(self, amsgrad: bool) -> None:
        if amsgrad:
            raise NotImplementedError("FusedAdam has no amsgrad. Use torch.optim.AdamW for that.")
        first, second, master = self.name_to_dtype_map.values()
        master = master if self.master_weights else torch.float32
        for name, dtype, choices in (
            ("exp_avg_dtype", first, _MOMENT_DTYPES),
            ("exp_avg_sq_dtype", second, _MOMENT_DTYPES),
            ("master_weight_dtype", master, (torch.float32, torch.float16)),
        ):
            if dtype not in choices:
                raise NotImplementedError(f"{name} must be one of {choices}: got {dtype!r}.")
        has_plain_moments = first == second and first in (torch.float32, torch.bfloat16)
        is_plain = has_plain_moments and master == torch.float32 and not self.store_param_remainders
        if self.capturable and not is_plain:
            raise NotImplementedError(
                "capturable=True needs whole float32 master weights or none, and moments that are "
                "both float32 or both bfloat16. Change those, or leave capturable off."
            )

    def add_param_group(self, param_group: _Group) -> None:
        """Adds a group, whose settings are checked first."""
        group = self.defaults | param_group
        check_not_negative(**{name: group[name] for name in ("lr", "eps", "weight_decay")})
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers from 0 to below 1: got {group['betas']}.")
        super().add_param_group(param_group)
        self._place_numbers(self.param_groups[-1])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            self._place_numbers(group)

    def _place_numbers(self, group: _Group) -> None:
        if self.capturable:
            params = [p for each in (group, *self.param_groups) for p in each["params"]]
            where = params[0].device if params else None
            for name, dtype in (("lr", torch.float32), ("step", torch.int32)):
                value = torch.as_tensor(group.get(name, 0)).to(where, dtype, copy=True)
                group[name] = value.reshape(1 if name == "step" else ())
        elif group.get("step") is not None:
            group["step"] = int(group["step"])

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Sets the gradients that it reads to None, or fills them with zeros."""
        if not self.use_decoupled_grad:
            return super().zero_grad(set_to_none)
        sets_to_none = self._sets_to_none(set_to_none)
        for param in (p for group in self.param_groups for p in group["params"]):
            if sets_to_none:
                param.decoupled_grad = None
            elif (gradient := self._gradient_of(param)) is not None:
                gradient.zero_()
        return None

    # Stepping

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Updates the parameters that have a gradient, and returns what ``closure`` does.

        Args:
            closure: Computes the loss and the gradients.
            grad_scaler: The ``GradScaler`` that scaled the loss. ``scaler.step`` passes it.
        """
        loss = loss_from(closure)
        with self._stepping(grad_scaler) as update:
            update(self.param_groups)
        return loss

    @contextlib.contextmanager
    def _stepping(self, grad_scaler: Any = None) -> Iterator[Callable[[list[_Group]], None]]:
        """Surrounds one step, and gives the function that takes it for some of the parameters.

        ``memory_budget`` calls that for each slice. Only a step that ends is counted.
        """
        for group in self.param_groups:
            self._check_group(group)
        scale, found_inf = None, None
        if grad_scaler is not None and grad_scaler.is_enabled() and self.param_groups:
            if not self.capturable or self.use_decoupled_grad:
                raise NotImplementedError(
                    "step takes a grad_scaler only with capturable=True and ordinary gradients. "
                    "Call grad_scaler.step(optimizer)."
                )
            scale, found_inf = optimizer_calls.scale_and_overflow(grad_scaler, self)
        if self.master_weights and self.use_decoupled_grad and self.param_groups:
            stepped_weights.prepare_gathered()
        yield functools.partial(self._update, scale=scale, found_inf=found_inf)
        for group in self.param_groups:
            if self.capturable:
                group["step"] += 1 if found_inf is None else found_inf == 0
            else:
                group["step"] = (group.get("step") or 0) + 1

    def _gradient_of(self, param: Tensor) -> Tensor | None:
        return getattr(param, "decoupled_grad", None) if self.use_decoupled_grad else param.grad

    def _has_work_for(self, param: Tensor) -> bool:
        """Tells whether it has a gradient, or is trained and has yet to get its state."""
        is_new = param.requires_grad and not self.state.get(param)
        return is_new or self._gradient_of(param) is not None

    def _check_group(self, group: _Group) -> None:
        """Raises before anything has changed, so that the step can be taken again."""
        dtypes = set()
        for param in group["params"]:
            if (gradient := self._gradient_of(param)) is None:
                continue
            if gradient.layout != torch.strided:
                raise RuntimeError("FusedAdam takes no sparse gradient. Use torch's SparseAdam.")
            if gradient.shape != param.shape or gradient.device != param.device:
                raise RuntimeError(
                    f"A parameter of {tuple(param.shape)} on {param.device} has a gradient of "
                    f"{tuple(gradient.shape)} on {gradient.device}. They have to agree."
                )
            if is_sharded(gradient) != is_sharded(param):
                raise RuntimeError(
                    "A parameter and its gradient must both be DTensors, or neither."
                )
            if not isinstance(local_part(param), Float8Tensor):
                dtypes.add(param.dtype)
            elif self.capturable:
                raise NotImplementedError("FusedAdam steps FP8 weights only with capturable=False.")
        if others := dtypes - {*_WEIGHT_DTYPES}:
            raise NotImplementedError(f"FusedAdam has no {others.pop()}. Use torch.optim.AdamW.")
        if {torch.float16, torch.bfloat16} <= dtypes:
            raise RuntimeError("Put float16 and bfloat16 parameters in separate groups.")

    @torch.no_grad()
    def _update(self, groups: list[_Group], scale: Tensor | None, found_inf: Tensor | None) -> None:
        for group in groups:
            count = group["step"] if self.capturable else group.get("step") or 0
            settings = AdamSettings(
                group["lr"],
                group["betas"][0],
                group["betas"][1],
                group["eps"],
                group["weight_decay"],
                decouples=bool(self.adam_w_mode),
                step=count + 1 if group["bias_correction"] else math.inf,
                grad_scale=scale,
                found_inf=found_inf,
            )
            together = []
            for param in filter(self._has_work_for, group["params"]):
                state = self.state[param]
                for name in [name for name in self._names() if name not in state]:
                    self._start(param, name)
                if (gradient := self._gradient_of(param)) is None:
                    continue
                if is_sharded(gradient):  # under tensor parallelism, it may be a partial sum
                    gradient = gradient.redistribute(placements=param.placements)  # type: ignore
                tensors = [*map(local_part, (param, gradient, *map(state.get, self._names())))]
                if isinstance(tensors[0], Float8Tensor) or any(map(formats.is_scaled, tensors[2:])):
                    self._update_through_copies(param, tensors, settings)
                else:
                    together.append(_in_their_roles(tensors))
            adam(together, settings)

    def _update_through_copies(
        self, param: Tensor, tensors: list[Tensor], settings: AdamSettings
    ) -> None:
        """Steps a parameter whose weight or state has a scale, which needs all the new values."""
        weight, gradient, *state = tensors
        pairs = zip(self._names(), state)
        copies = {n: self.get_unscaled_state(param, n) for n, t in pairs if formats.is_scaled(t)}
        state = [copies.get(name, held) for name, held in zip(self._names(), state)]
        if isinstance(weight, Float8Tensor):
            values = state[2] if self.master_weights else formats.read(weight, None)
            adam([[values, gradient, *state[:2]]], settings)
            stepped_weights.write(weight, values)
        else:
            adam([_in_their_roles([weight, gradient, *state])], settings)
        for name, values in copies.items():
            self.set_scaled_state(param, name, values)

    # What GradScaler reads, and what NeMo Automodel's own ``step`` does

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self.capturable and not self.use_decoupled_grad

    @property
    def fuse_unscale(self) -> bool:
        first, second, _ = self.name_to_dtype_map.values()
        return first == second == torch.bfloat16

    multi_tensor_adam = multi_tensor_adam_param_remainder = staticmethod(multi_tensor_adam)
    _dummy_overflow_buf = None


def _in_their_roles(tensors: list[Tensor]) -> list[Tensor]:
    """A float32 weight is its own master, and so the one in its state only follows it."""
    weight, gradient, first, second, *master = tensors
    if master and weight.dtype == torch.float32:
        return [*master, gradient, first, second, weight]
    return tensors

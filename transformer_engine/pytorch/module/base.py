"""Implements what all modules share: parameters, dtypes, tensor parallelism and FP8 state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...common.recipe import DelayedScaling
from ...placeholders.ignored import UserBufferQuantizationMode, destroy_ub, initialize_ub
from .. import cpu_offload
from ..common_types import InitMethod, ProcessGroup, TrackerGetter
from ..compute import wgrad
from ..compute.linear import LinearOp, NeededGradients
from ..distributed import layouts
from ..options import check_choice, divide
from ..quantization import extra_state, load_planner, state, tape
from ..quantization.casts import NO_CASTS, GemmCasts, KnownScale, Operand
from ..quantization.module_scales import SLOTS, Fp8Meta, ModuleScales
from ..quantization.selection import Casts, choose_casts
from ..tensor import QuantizedTensor
from ..utils import get_default_init_method, init_method_constant
from .function import autocast_dtype, in_dtype
from .owner import ParameterOwner, Placement
from .parameters import ParameterSpec, resolve_device, sharded_along, split_sizes
from .projection import BoundProjection, Projection, joined, weight_operand

__all__ = [
    "TransformerEngineBaseModule",
    "UserBufferQuantizationMode",
    "destroy_ub",
    "get_dummy_wgrad",
    "initialize_ub",
]

_ZEROS = init_method_constant(0.0)


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """Returns a stand-in for a gradient that went to ``main_grad``: garbage, or zeros if asked."""
    return wgrad.dummy_gradient(shape, dtype, resolve_device(None), zero)


class TransformerEngineBaseModule(ParameterOwner):
    """This is the base of the modules that have parameters or an ``_extra_state``."""

    def __init__(
        self,
        *,
        name: str | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: TrackerGetter | None = None,
        fuse_wgrad_accumulation: bool = False,
    ) -> None:
        super().__init__()
        self.name = name
        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.get_rng_state_tracker = get_rng_state_tracker
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._scales = ModuleScales(name)
        self._projections: list[Projection] = []
        self._fp8_weights: dict[Projection, Operand] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_scales" not in state:  # a module that release 0.1 pickled
            self._scales = ModuleScales()
            self._scales.meta = vars(self).pop("fp8_meta")
            for projection in self._projections:
                parts = self._named(projection.weight_names)
                self._scales.shapes.append((sum(map(len, parts)), parts[0].shape[1]))

    @property
    def fp8_meta(self) -> Fp8Meta:
        """Returns the delayed scales and their recipe, once there are any.

        FP8 weights imply a recipe.
        """
        if "recipe" not in self._scales.meta and self.primary_weights_in_fp8:
            self._scales.meta["recipe"] = DelayedScaling()
        return self._scales.meta

    @fp8_meta.setter
    def fp8_meta(self, meta: Fp8Meta) -> None:
        self._scales.meta = meta

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        """Gives the group to a module that was built with ``tp_size`` alone."""
        if tp_group is not None and dist.get_world_size(tp_group) != self.tp_size:
            raise ValueError(
                f"This module was built for tp_size={self.tp_size}, but the group has "
                f"{dist.get_world_size(tp_group)} ranks. Build it with the group's size."
            )
        self.tp_group = tp_group

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialises the parameters again. Those on the meta device move to a real one."""
        super().reset_parameters(defer_init)
        self._fp8_weights.clear()

    def get_extra_state(self) -> Tensor:
        """Returns the FP8 scales and their history, as a uint8 tensor."""
        # Megatron's subclass of GroupedLinear has this method, which deals the state out.
        is_dealt_out = hasattr(self, "_split_extra_state")
        return load_planner.loadable(extra_state.encode(self.fp8_meta, is_dealt_out), self)

    def set_extra_state(self, state: Any) -> None:
        """Loads what :meth:`get_extra_state` gave, here or in any upstream version."""
        # Upstream's norms and attention store state too, which has no use here.
        gemms = len(self._projections)
        self.fp8_meta = extra_state.decode(state, gemms) if gemms else {}
        self._fp8_weights.clear()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Upstream's versions disagree about which modules have the key. This dict is a copy.
        state_dict.pop(f"{prefix}fused_attention._extra_state", None)
        key = f"{prefix}_extra_state"
        if key not in state_dict:
            state_dict[key] = self.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    # Construction

    def _add_norm(
        self, prefix: str, shape: Sequence[int], where: Placement, *, rms: bool, centered: bool
    ) -> None:
        tags = {"sequence_parallel": self.sequence_parallel}
        gamma = ParameterSpec(init_method_constant(0.0 if centered else 1.0), tags)
        self._add_parameter(f"{prefix}weight", shape, gamma, where)
        if not rms:
            self._add_parameter(f"{prefix}bias", shape, ParameterSpec(_ZEROS, tags), where)

    def _add_projection(
        self,
        features: tuple[int, int],
        where: Placement,
        *,
        parallel_mode: str | None,
        init_method: InitMethod | None,
        bias: bool,
        return_bias: bool = False,
        split: Sequence[str] | Mapping[str, int] | None = None,
        tracker_name: str | None = None,
        suffix: str = "",
    ) -> tuple[int, int]:
        """Adds a linear map's parameters, and returns this rank's input and output features.

        ``features`` are those of the whole map.
        """
        check_choice("parallel_mode", parallel_mode, ("column", "row", None))
        is_row = parallel_mode == "row"
        inputs = divide("in_features", features[0], "tp_size", self.tp_size if is_row else 1)
        sizes = split_sizes(split, features[1], self.tp_size if parallel_mode == "column" else 1)
        if len(sizes) > 1 and self.fuse_wgrad_accumulation:
            raise ValueError(
                "fuse_wgrad_accumulation needs one weight with one main_grad. Leave out "
                "parameters_split, or pass fuse_qkv_params=True."
            )
        tags = sharded_along(int(is_row)) if parallel_mode else {}
        weight_spec = ParameterSpec(
            init_method or get_default_init_method(),
            tags,
            self.get_rng_state_tracker,
            tracker_name,
            state.active.fp8_parameters,
            state.active.keeps_initial_values,
            SLOTS["fwd"] * len(self._projections) + 1,
        )
        bias_tags = {"sequence_parallel": self.sequence_parallel} if is_row else tags
        for prefix, size in sizes.items():
            self._add_parameter(f"{prefix}weight{suffix}", (size, inputs), weight_spec, where)
        for prefix, size in sizes.items():
            if bias:
                self._add_parameter(
                    f"{prefix}bias{suffix}", [size], ParameterSpec(_ZEROS, bias_tags), where
                )
            else:
                weight = getattr(self, f"{prefix}weight{suffix}")
                device = "cpu" if weight.is_meta else weight.device  # nothing would move it
                setattr(self, f"{prefix}bias{suffix}", weight.new_empty(0, device=device))
        weights = tuple(f"{prefix}weight{suffix}" for prefix in sizes)
        biases = tuple(f"{prefix}bias{suffix}" for prefix in sizes if bias)
        self._projections.append(Projection(weights, biases, parallel_mode, return_bias))
        self._scales.shapes.append((sum(sizes.values()), inputs))
        return inputs, sum(sizes.values())

    # One call

    @property
    def _scope(self) -> str:
        return self.name or type(self).__name__

    def _as_rows(self, inp: Tensor, features: int) -> Tensor:
        """Returns the input as ``[rows, features]``, in the dtype that this call computes in."""
        shape = inp.shape
        if not shape or shape[-1] != features:
            raise ValueError(
                f"{self._scope} takes {features} features in the last dimension, but the input's "
                f"shape is {tuple(inp.shape)}."
            )
        inp = inp.dequantize() if isinstance(inp, QuantizedTensor) else inp
        parameter = getattr(self, self._projections[0].weight_names[0])
        dtype = autocast_dtype(inp)
        if inp.device != parameter.device or not (dtype or inp.dtype is parameter.dtype):
            raise TypeError(
                f"{self._scope} has {parameter.dtype} parameters on {parameter.device}, but the "
                f"input is {inp.dtype} on {inp.device}. Convert one with .to(), or, for the dtype, "
                "use torch.autocast."
            )
        rows = inp.reshape(-1, features)
        return (rows if dtype is None else rows.to(dtype)).contiguous()

    def _plain_maps(self, x: Tensor) -> list[tuple[Tensor, Tensor | None]] | None:
        """Returns each map's weight and bias, if this call is to run in tiles and is able to.

        FP8 scales, collectives and ``main_grad`` all take the tokens together.
        """
        if not cpu_offload.is_recorded(x) or self.fuse_wgrad_accumulation:
            return None
        spread = [self._layout(projection) for projection in self._projections]
        weights = [[getattr(self, name) for name in p.weight_names] for p in self._projections]
        is_fp8 = tape.may_use_fp8(self._scales) or isinstance(weights[0][0], QuantizedTensor)
        if is_fp8 or any(layout is not layouts.LOCAL for layout in spread):
            return None
        self._casts(spread, x)  # so that a checkpoint counts this call
        return [
            (joined(parts), None if projection.returns_bias else self._bias(projection, x.dtype))
            for projection, parts in zip(self._projections, weights)
        ]

    def _bind(
        self,
        x: Tensor,
        input_needs_grad: bool,
        is_first_microbatch: bool | None,
        side_by_side: bool = False,
    ) -> list[BoundProjection]:
        """Fixes everything about this call's linear maps, so that backward reads no global.

        Each map takes the output of the one before, unless they work ``side_by_side``.
        """
        spread = list(map(self._layout, self._projections))
        dtype, fuses, is_first = x.dtype, self.fuse_wgrad_accumulation, bool(is_first_microbatch)
        bound = []
        each_casts, is_repeat = self._casts(
            spread, x, is_first_microbatch is not None and not is_first
        )
        for projection, layout, casts in zip(self._projections, spread, each_casts):
            names = projection.weight_names
            parts = self._named(names) if len(names) > 1 else (getattr(self, names[0]),)
            weight = joined(parts)
            adds_bias = projection.bias_names and not projection.returns_bias
            bias = self._bias(projection, dtype) if adds_bias else None
            needs = NeededGradients(
                input_needs_grad, weight.requires_grad, bias is not None and bias.requires_grad
            )
            op = LinearOp(dtype, layout, casts, needs, parts, fuses, is_first)
            if is_first_microbatch is None:
                operand = weight_operand(weight, parts, casts, dtype)
            else:
                operand = self._cached_operand(projection, op, weight, is_repeat)
            bound.append(BoundProjection(op, weight, operand, bias))
            if not side_by_side:
                input_needs_grad = True in needs
        return bound

    def _named(self, names: Sequence[str]) -> tuple[Tensor, ...]:
        return tuple([getattr(self, name) for name in names])

    def _bias(self, projection: Projection, dtype: torch.dtype) -> Tensor | None:
        parts = self._named(projection.bias_names)
        return in_dtype(joined(parts), dtype) if parts else None

    def _cached_operand(
        self, projection: Projection, op: LinearOp, weight: Tensor, is_repeat: bool
    ) -> Operand:
        # Only FP8 casts are cached: without FP8, Megatron passes True just once, ever.
        if not op.casts.is_fp8 or isinstance(weight, QuantizedTensor):
            return weight_operand(weight, op.parameters, op.casts, op.dtype)
        cast, cached = op.casts.weight, self._fp8_weights.get(projection)
        if cached and isinstance(cast, KnownScale) and cast.quantize.scale is cached.scale:
            return cached
        del cached
        if not is_repeat:  # a second run may be older than what is cached
            self._fp8_weights.pop(projection, None)
        operand = weight_operand(weight, op.parameters, op.casts, op.dtype)._replace(parts=())
        if not is_repeat:
            self._fp8_weights[projection] = operand
        return operand

    def _with_cached_scale(self, projection: Projection, casts: GemmCasts, x: Tensor) -> GemmCasts:
        cached = self._fp8_weights.get(projection)
        if cached is None or not (casts.is_fp8 and _is_usable(cached, x)):
            return casts
        return casts._replace(weight=KnownScale.of(cached))

    def _layout(self, projection: Projection) -> layouts.Layout:
        if projection.parallel_mode is None or self.tp_size == 1:
            return layouts.LOCAL
        if self.tp_group is None:
            raise RuntimeError(
                f"{self._scope} has tp_size={self.tp_size} but no group. Pass tp_group, or call "
                "set_tensor_parallel_group() before the first forward."
            )
        kind = layouts.RowParallel if projection.parallel_mode == "row" else layouts.ColumnParallel
        return kind(self.tp_group, self.sequence_parallel)

    def _casts(
        self, spread: Sequence[layouts.Layout], x: Tensor, reuses_weights: bool = False
    ) -> tuple[Casts, bool]:
        """Returns the casts of each map, and whether this is a checkpoint's second run."""
        if not state.has_been_on:
            return (NO_CASTS,) * len(spread), False

        def choose() -> Casts:
            gatherers = [layout.input_gatherer for layout in spread]
            casts = choose_casts(state.active.state, self._scales, gatherers, x.device)
            pairs = zip(self._projections, casts)
            return (
                tuple(self._with_cached_scale(*pair, x) for pair in pairs)
                if reuses_weights
                else casts
            )

        casts, is_repeat = tape.casts_for(self._scales, self._scope, choose)
        return casts or (NO_CASTS,) * len(spread), is_repeat

    def _shaped(self, y: Tensor, inp: Tensor, bound: Sequence[BoundProjection]) -> list[Tensor]:
        """Returns the output in the input's shape, followed by the bias if the caller adds that."""
        *leading, _ = inp.shape
        for projection in bound if leading and self.tp_size > 1 else ():
            leading[0] = projection.op.layout.output_rows(leading[0])
        results = [y.view(*leading, y.shape[1])]
        if self._projections[-1].returns_bias:
            bias = self._bias(self._projections[-1], y.dtype)
            results.append(y.new_empty(0) if bias is None else bias)
        return results


def _is_usable(cached: Operand, beside: Tensor) -> bool:
    made_for_inference = cached.data.is_inference() and not torch.is_inference_mode_enabled()
    return cached.data.device == beside.device and not made_for_inference

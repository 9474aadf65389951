"""Creates, shards, tags and initialises parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..common_types import DeviceLike, InitMethod, TrackerGetter
from ..distributed.rng import forked
from ..options import divide
from ..quantization import state
from ..tensor import Float8Tensor, rounding
from ..tensor.shards import local_part, shard_of


def resolve_device(device: DeviceLike) -> torch.device:
    """Returns the device to put parameters on.

    With none given, that is torch's default device if one is set, else the GPU if there is one.
    """
    if device is None:
        default = torch.get_default_device()
        return (
            torch.device("cuda") if default.type == "cpu" and torch.cuda.is_available() else default
        )
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(
            f"device={device!r} needs a GPU. Leave device out to fall back to the CPU."
        )
    return resolved


def real_device() -> torch.device:
    """Returns the default device, as if that had not been set to meta."""
    if (default := resolve_device(None)).type != "meta":
        return default
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class ParameterSpec:
    """Says how to initialise a parameter, now or after it was built on the meta device."""

    init: InitMethod
    tags: Mapping[str, Any]  # Megatron reads these to reduce and checkpoint the parameter
    get_tracker: TrackerGetter | None = None
    tracker_name: str | None = None
    fp8: bool = False
    keeps_initial_value: bool = False
    fp8_meta_index: int | None = None  # a GEMM's weight has this slot in the forward scales

    @torch.no_grad()
    def initialise(self, parameter: Any) -> None:
        """Gives a real parameter its initial values.

        An FP8 or sharded one takes them from a whole, ordinary tensor. So an ``init`` that takes
        several steps is rounded once, and sharding changes neither the values nor the scale.
        """
        local = local_part(parameter)
        if local is parameter and not isinstance(local, Float8Tensor):
            self._fill(parameter)
            return
        whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=local.device)
        # While transformers loads a model, torch.nn.init passes over tensors that have this mark.
        if is_loaded := getattr(parameter, "_is_hf_initialized", False):
            vars(whole.fill_(torch.nan))["_is_hf_initialized"] = True
        self._fill(whole)
        if is_loaded and whole.isnan().all():
            return
        values = whole if local is parameter else shard_of(whole, like=parameter)
        if not isinstance(local, Float8Tensor):
            local.copy_(values)
            return
        local._assign(values, rounding.fitted(rounding.amax(whole), local._fp8_dtype))
        if self.keeps_initial_value or state.active.keeps_initial_values:
            vars(local)["_high_precision_init_val"] = values.to("cpu", copy=values is not whole)

    def _fill(self, values: Tensor) -> None:
        with forked(self.get_tracker, self.tracker_name):
            self.init(values)


def sharded_along(dim: int) -> dict[str, Any]:
    return {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}


def split_sizes(
    split: Sequence[str] | Mapping[str, int] | None, out_features: int, shards: int
) -> dict[str, int]:
    """Maps the prefix of each piece's name to the output features that this rank holds of it."""
    if split is None:
        sizes = {"": out_features}
    elif isinstance(split, str) or not split:
        raise ValueError(
            f"parameters_split needs several names, or names with sizes: got {split!r}."
        )
    elif isinstance(split, Mapping):
        sizes = {f"{name.rstrip('_')}_": size for name, size in split.items()}
    else:
        each = divide("out_features", out_features, "the length of parameters_split", len(split))
        sizes = {f"{name.rstrip('_')}_": each for name in split}
    if sum(sizes.values()) != out_features:
        raise ValueError(
            f"parameters_split needs distinct names whose sizes add up to out_features "
            f"({out_features}): got {split!r}."
        )
    return {
        prefix: divide("out_features", size, "tp_size", shards) for prefix, size in sizes.items()
    }

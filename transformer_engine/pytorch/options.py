"""Checks upstream's options that do nothing here: the speed hints, and those that are refused."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

# They cannot change a result. So is every name that starts with "ub_".
SPEED_HINTS = frozenset(
    {
        "cp_comm_type",
        "cp_global_ranks",
        "cp_stream",
        "fast_zero_fill",
        "micro_batch_size",
        "num_splits",
        "pad_between_seqs",
        "save_original_input",
        "seq_length",
        "symmetric_ar_type",
        "thd_attention_policy_dispatch",
        "use_grouped_tensor",
    }
)

# name -> (the values that mean "off", what to do instead)
UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "activation_params": ((None, {}), "Use an activation that takes no parameters."),
    "bf16_backward": ((None, False), "Attention always runs in high precision."),
    "cp_group": ((None,), "Give it to the constructor of an attention module."),
    "delay_wgrad_compute": ((None, False), "Give it to the constructor of a linear module."),
    "dgrad_out": ((None,), "Copy the input's gradient into your buffer."),
    "fp8_grad": ((None, False), "Round gradients yourself, with Float8Tensor.to_float8."),
    "fp8_output": ((None, False), "Round the result yourself, with Float8Tensor.to_float8."),
    "out": ((None,), "Copy the result into your buffer."),
    "return_max_logit": ((None, False), "Give it to the constructor of DotProductAttention."),
    **dict.fromkeys(
        ("score_mod", "score_mod_bprop", "score_mod_bprop_tensors", "score_mod_tensors"),
        ((None,), "Use core_attention_bias, softcap or an arbitrary attention_mask."),
    ),
    "single_grouped_bias": ((None, False), "Each expert has a parameter of its own."),
    "single_grouped_weight": ((None, False), "Each expert has a parameter of its own."),
    "softcap": ((None, 0), "Give it to DotProductAttention, or to a module that has one."),
    "softmax_type": ((None, "vanilla"), "Give it to the constructor of an attention module."),
    "thd_attention_policies": ((None,), "Call attention once for each policy."),
}


def check_other_options(owner: object, options: Mapping[str, Any]) -> None:
    """Lets speed hints and switched-off features through, and raises for all else."""
    for name, value in options.items():
        if name in UNSUPPORTED:
            off, instead = UNSUPPORTED[name]
            if isinstance(value, Tensor):  # to compare or print it would read the device
                raise NotImplementedError(f"{name} is not supported. {instead}")
            if value not in off:
                raise NotImplementedError(f"{name}={value!r} is not supported. {instead}")
        elif name not in SPEED_HINTS and not name.startswith("ub_"):
            raise TypeError(f"{type(owner).__name__} got an unexpected keyword argument {name!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}: got {value!r}.")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is a probability, from 0 to 1: got {value}.")


def divide(name: str, total: int, parts_name: str, parts: int) -> int:
    if parts < 1 or total % parts:
        raise ValueError(f"{name} ({total}) must be a multiple of {parts_name} ({parts}).")
    return total // parts

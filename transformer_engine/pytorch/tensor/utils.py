"""Names that Megatron imports for ``fp8_param``, which is not supported."""

from ..options import unsupported_function

__all__ = ["cast_master_weights_to_fp8", "replace_raw_data"]

_INSTEAD = "Turn off Megatron's fp8_param (--fp8-param-gather); FP8 GEMMs work without it."
replace_raw_data = unsupported_function("replace_raw_data", _INSTEAD)
cast_master_weights_to_fp8 = unsupported_function("cast_master_weights_to_fp8", _INSTEAD)

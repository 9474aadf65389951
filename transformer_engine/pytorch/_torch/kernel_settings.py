"""The process-wide settings by which torch picks a kernel or a dtype, and so an operator's bits.

A program may change them just for its forward, and replays and tiles must find them the same.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from . import checks, private

_Result = TypeVar("_Result")

# torch._C has a _get_ and a _set_ function for each.
_NAMES = (
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "blas_preferred_backend",
    "cublas_allow_fp16_accumulation",
    "cpu_allow_fp16_reduced_precision_reduction",
    "sm_carveout_experimental",
)
_NEWER_NAMES = "cublaslt_prefer_grouped_gemm", "cudnn_depthwise_kernel"  # which 2.11 lacks
_PAIRS = (  # whether sums may have less precision, and whether they may be split
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_reduced_precision_reduction",
)
_OLDER_PRECISIONS = "cudnn_allow_tf32", "float32_matmul_precision"
_PRECISIONS = ("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv")
_REFUSED = object()
_FIRST_PAIR = 2  # their places among the settings
_FIRST_NAME = _FIRST_PAIR + len(_PAIRS)


class _Setting(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], None]


def current() -> list[Any]:
    return [get() for get, _ in _settings()]


def steadier(settings: list[Any], is_on_a_gpu: bool) -> list[list[Any]]:
    """Returns ``settings``, and then those under which a GEMM depends less on its number of rows.

    cuBLAS splits a long sum when the result is small. Only cuBLASLt can be told not to.
    """
    if not is_on_a_gpu:
        return [settings]
    unsplit = settings.copy()
    unsplit[_FIRST_PAIR : _FIRST_PAIR + len(_PAIRS)] = [(False, False)] * len(_PAIRS)
    if torch.version.cuda is not None:
        unsplit[_FIRST_NAME + _NAMES.index("blas_preferred_backend")] = private.CUBLASLT
    return [settings] if unsplit == settings else [settings, unsplit]


def run_under(settings: list[Any], function: Callable[..., _Result], *args: Any) -> _Result:
    present = current()
    if present == settings:
        return function(*args)
    try:
        _apply(settings)
        result = function(*args)
        _apply(present)
    except BaseException:  # not `finally`, since the interrupt may have come in the line above
        _apply(present)
        raise
    return result


def _apply(settings: list[Any]) -> None:
    for (get, put), value in zip(_settings(), settings):
        if value is not _REFUSED and get() != value:  # an earlier one may have set this one too
            put(value)


@functools.cache
def _settings() -> list[_Setting]:
    newer = [name for name in _NEWER_NAMES if hasattr(torch._C, f"_get_{name}")]
    get_precision, put_precision = _find("get_fp32_precision_getter", "set_fp32_precision_setter")
    (get_determinism,) = _find("get_deterministic_algorithms")
    return [
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(get_determinism, _put_determinism),
        *(_Setting(get, functools.partial(_put_pair, put)) for get, put in map(_named, _PAIRS)),
        *map(_named, (*_NAMES, *newer)),
        *(
            _Setting(functools.partial(_unless_refused, get), put)
            for get, put in map(_named, _OLDER_PRECISIONS)
        ),
        *(
            _Setting(functools.partial(get_precision, *key), functools.partial(put_precision, *key))
            for key in _PRECISIONS
        ),
    ]


def _find(*names: str) -> list[Any]:
    return [private.find(f"torch._C:_{name}", "recomputation") for name in names]


def _named(name: str) -> _Setting:
    return _Setting(*_find(f"get_{name}", f"set_{name}"))


def _put_determinism(is_on: bool) -> None:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(is_on, warn_only=warn_only)


def _put_pair(put: Callable[..., None], pair: tuple[bool, bool]) -> None:
    put(*pair)


def _unless_refused(get: Callable[[], Any]) -> Any:
    """Once a program has used the newer ``fp32_precision``, torch refuses to say."""
    try:
        return get()
    except RuntimeError:
        return _REFUSED


@checks.behaviour(
    "the settings that choose kernels can be read", checks.RECOMPUTATION, checks.TILES
)
def _check_settings() -> bool:
    """Writing one could change the bits of another thread's operator."""
    return all(len(_named(name).get()) == 2 for name in _PAIRS) and bool(current())

"""The speeds of a GPU: from a table, from the user's figures, or measured on this machine."""

import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ....common.sizes import GIB, MIB, format_bytes, parse_amount, split_amount
from ..platform.device import Device, device_for, has_gpu

# For a GPU that is known only by its bfloat16 rate. The table's GeForce cards are near these.
_FP32_SHARE, _ATTENTION_SHARE, _FLOPS_FOR_A_BYTE, _PCIE_4 = 1 / 3, 0.85, 140, 24e9
_MOST_TFLOPS, _MOST_GB_PER_SECOND = 1e5, 1e5
_BRANDS = re.compile(r"nvidia|geforce|rtx|hbm\de?|sxm\d?|[\W_]")
_SIZE = re.compile(r"\b(\d{1,3}) ?gi?b\b")  # in a card's name
_TRIAL_WIDTH, _TRIALS = 4096, 8
_COPIED_BYTES, _UPLOADED_BYTES = 256 * MIB, 32 * MIB  # the first is more than any cache holds
_ROOM_FOR_TRIALS = GIB


class Gpu(NamedTuple):
    """What a GPU sustains, in operations or bytes per second, which is less than its rating."""

    name: str
    memory: int  # that a process can allocate
    flops: float  # of products in 16 bits
    fp32_flops: float
    attention_flops: float
    memory_speed: float
    link_speed: float  # from pinned memory, each way


def _card(name: str, gib: int, tflops: tuple[int, int, int], memory: int, link: int) -> Gpu:
    half, full, attention = (rate * 1e12 for rate in tflops)
    return Gpu(name, gib * GIB, half, full, attention, memory * 1e9, link * 1e9)


# Rounded from measurements that the cards' owners have published.
KNOWN = [
    _card("RTX 3090", 23, (72, 25, 60), 830, 24),
    _card("RTX 4090", 23, (160, 54, 145), 900, 24),
    _card("RTX 5060 Ti", 15, (47, 17, 42), 390, 25),
    _card("RTX 5090", 31, (210, 57, 185), 1550, 50),
    _card("A100", 78, (250, 19, 180), 1650, 25),
    _card("H100", 78, (700, 50, 350), 2700, 52),
    _card("H200", 140, (700, 50, 350), 3870, 52),
]


def choose(name: Any, memory: Any, tflops: Any, memory_speed: Any, link_speed: Any) -> Gpu:
    """Returns the named GPU, or else this machine's, with any figures that are given put in."""
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"gpu must be a name such as 'RTX 4090': got {name!r}.")
    flops = 1e12 * checked_rate("tflops", tflops, "TFLOP/s", _MOST_TFLOPS)
    given = {
        "memory": _checked_memory(memory),
        "memory_speed": checked_speed("memory_speed", memory_speed),
        "link_speed": checked_speed("link_speed", link_speed),
    }
    gpu = None if name is None else _named(name)
    if gpu is None and flops and given["memory"]:
        gpu = _like_a_geforce(name or "the GPU given", 0, flops)
    elif gpu is None and name is None and has_gpu():
        gpu = _measured()
    elif gpu is None:
        fault = "This machine has no GPU" if name is None else f"The GPU {name!r} is not known"
        fault += ", and only one of its two figures is given" * bool(flops or given["memory"])
        raise ValueError(
            f"{fault}. Give gpu as one of {', '.join(each.name for each in KNOWN)}, or give any "
            "other by its figures: gpu_memory, such as 16GiB, and its bfloat16 tflops, such as 90."
        )
    if flops:
        gpu = gpu._replace(flops=flops, attention_flops=gpu.attention_flops * flops / gpu.flops)
    changes: dict[str, Any] = {key: value for key, value in given.items() if value}
    return gpu._replace(**changes)


def checked_rate(name: str, value: Any, unit: str, most: float) -> float:
    """Returns it as a float, or 0 if it was left out."""
    if value is None:
        return 0
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of {unit}: got {value!r}.")
    if not 0.001 <= float(value) <= most:
        raise ValueError(f"{name} is in {unit}, from 0.001 to {most:.0f}: got {value!r}.")
    return float(value)


def checked_speed(name: str, value: Any) -> float:
    """Returns a speed in GB/s as bytes per second, or 0 if it was left out."""
    return 1e9 * checked_rate(name, value, "GB/s", _MOST_GB_PER_SECOND)


def checked_size(name: str, value: Any) -> int:
    """Returns a size that cannot be a share, since it describes another machine."""
    number, unit = split_amount(name, value, "'24GiB'")
    is_a_size = unit != "%" and (unit or number == 0 or number >= MIB)
    nbytes = parse_amount(name, value, "a whole") if is_a_size else None
    if nbytes is None:
        raise ValueError(f"{name}={value!r} must be a size with its unit, such as '24GiB'.")
    return int(nbytes)


def _checked_memory(value: Any) -> int:
    nbytes = 0 if value is None else checked_size("gpu_memory", value)
    if value is not None and nbytes < MIB:
        raise ValueError(f"gpu_memory is {format_bytes(nbytes)}. Give a size such as '24GiB'.")
    return nbytes


def _named(name: str) -> Gpu | None:
    """Takes a name as nvidia-smi or a shop writes it. A size in it may be a smaller model's."""
    size, bare = _SIZE.search(name.lower()), _BRANDS.sub("", _SIZE.sub("", name.lower()))
    gpu = next((each for each in KNOWN if _BRANDS.sub("", each.name.lower()) == bare), None)
    if gpu is None or size is None:
        return gpu
    return gpu._replace(memory=min(gpu.memory, max(1, int(size[1]) - 1) * GIB))


def _like_a_geforce(name: str, memory: int, flops: float) -> Gpu:
    rates = _FP32_SHARE * flops, _ATTENTION_SHARE * flops, flops / _FLOPS_FOR_A_BYTE
    return Gpu(name, memory, flops, *rates, _PCIE_4)


def _measured() -> Gpu:
    """Times this machine's own, since its slot and its power limit matter as much as its name."""
    device = device_for(torch.device("cuda"))
    assert device is not None
    if device.capacity() - device.usage().used < _ROOM_FOR_TRIALS:
        raise ValueError(
            "This machine's GPU is too full to be measured. Free it, or give gpu a name."
        )
    # A GPU multiplies equal numbers faster, and random ones would advance the user's generator.
    full = torch.arange(_TRIAL_WIDTH**2, device=device.where).sin().view(_TRIAL_WIDTH, -1).float()
    half, products = full.half(), 2 * _TRIAL_WIDTH**3
    data = torch.zeros(_COPIED_BYTES, dtype=torch.uint8, device=device.where)
    pinned = torch.zeros(_UPLOADED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    heads = half.view(1, 32, -1, 128)
    attend = torch.nn.functional.scaled_dot_product_attention
    return Gpu(
        "this machine's GPU",
        device.capacity(),
        products / _seconds(device, lambda: half @ half),
        products / _seconds(device, lambda: full @ full),
        products / _seconds(device, lambda: attend(heads, heads, heads, is_causal=True)),
        2 * data.nbytes / _seconds(device, data.clone),
        pinned.nbytes / _seconds(device, lambda: pinned.to(device.where, non_blocking=True)),
    )


def _seconds(device: Device, work: Callable[[], object]) -> float:
    work()  # which loads its kernel
    start = device.mark()
    for _ in range(_TRIALS):
        work()
    return device.seconds(start, device.mark()) / _TRIALS

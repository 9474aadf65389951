"""Amounts of memory, as people type them and as we print them."""

import math
import numbers
import re
from typing import Any

KIB, MIB, GIB = 2**10, 2**20, 2**30

_UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}
_AMOUNT = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-z%]*)", re.ASCII)


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def split_amount(name: str, text: str, examples: str) -> tuple[float, str]:
    """The number and its unit, in lower case."""
    if "," in text:
        raise ValueError(
            f"{name}={text!r} is ambiguous: a comma could mark decimals or thousands. Use a point "
            "for decimals, and no separator for thousands."
        )
    match = _AMOUNT.fullmatch(" ".join(text.lower().split()))
    if match is None or not math.isfinite(number := float(match[1].replace("_", ""))):
        raise ValueError(f"{name}={text!r} is not an amount. Give one such as {examples}.")
    return number, match[2]


def parse_bytes(name: str, value: Any, examples: str = "'12GiB' or '500 MB'") -> int:
    """An int, or a string with a unit. GB is 10**9 and GiB is 2**30."""
    if isinstance(value, str):
        number, unit = split_amount(name, value, examples)
        if unit in _UNITS:
            return round(number * _UNITS[unit])
        if f"{unit}b" in _UNITS and len(unit) == 1:
            letter = unit.upper()
            raise ValueError(
                f"{name}={value!r} is ambiguous. Write '{number:g}{letter}iB' for powers of 1024, "
                f"or '{number:g}{letter}B' for powers of 1000."
            )
        if unit or number % 1:
            raise ValueError(f"{name}={value!r} needs a known unit, as in {examples}.")
        value = int(number)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} must be an int of bytes or a string such as {examples}: got {value!r}."
        )
    count = int(value)
    if count != 0 and count < MIB:
        raise ValueError(
            f"{name}={count} counts bytes, and under 1 MiB is probably a mistake. Give the "
            f"unit, as in {examples}."
        )
    return count

"""Parses amounts of memory as people compute and type them, and formats them for printing."""

import decimal
import math
import numbers
import re
from typing import Any

KIB, MIB, GIB = 2**10, 2**20, 2**30

_UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {f"{_letter}b": 1000**_power}
    _UNITS |= {f"{_letter}ib": 1024**_power, f"{_letter}i": 1024**_power}  # Kubernetes writes Gi
_AMOUNT = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-z%]*)", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"([1-9]\d{0,2})\.(\d{3})")
_MOST_BYTES = 2**64


class Share(float):
    """Represents a part of some whole, where 1 is all of it."""


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def parse_amount(name: str, value: Any, whole: str) -> int | Share | None:
    """Returns a budget as a count of bytes, as a share of ``whole``, or as None for ``"auto"``.

    GB is 10**9 bytes, and GiB or Gi is 2**30. A number with no unit is a share if it is a float up
    to 1, and bytes if it is 1 MiB or more. Anything in between is probably a mistake.
    """
    examples = "'20GiB', '80%' or 'auto'"
    if isinstance(value, str) and value.strip().lower() == "auto":
        return None
    number, unit = split_amount(name, value, examples)
    if unit in _UNITS:
        number *= _UNITS[unit]
    elif unit == "%" or not (unit or isinstance(number, int) or number >= MIB):
        share = number / 100 if unit else number
        if not 0 <= share <= 1:
            raise ValueError(
                f"{name}={value!r} is read as a share of {whole}, which goes from 0 to 1, or 100%. "
                "For bytes, give the unit, as in '20GiB'."
            )
        return Share(share)
    elif len(unit) == 1 and f"{unit}b" in _UNITS:
        size = f"{number:g}{unit.upper()}"
        raise ValueError(
            f"{name}={value!r} is ambiguous. Write '{size}iB' for powers of 1024, or '{size}B' for "
            "powers of 1000."
        )
    elif unit:
        raise ValueError(f"{name}={value!r} needs a known unit, as in {examples}.")
    elif number != 0 and number < MIB:
        raise ValueError(
            f"{name}={number} counts bytes, and under 1 MiB is probably a mistake. Give the unit, "
            f"as in {examples}."
        )
    if number > _MOST_BYTES:
        raise ValueError(f"{name} is more than any machine has. Give one such as {examples}.")
    return round(number)


def split_amount(name: str, value: Any, examples: str) -> tuple[int | float, str]:
    """Returns the number, which is an int only if it was written as one, and its unit, if any."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real | decimal.Decimal):
        raise TypeError(f"{name} must be a number, or a string such as {examples}: got {value!r}.")
    if not isinstance(value, str):
        return int(value) if isinstance(value, numbers.Integral) else float(value), ""
    if "," in value:
        raise ValueError(
            f"{name}={value!r} is ambiguous: a comma could mark decimals or thousands. Use a point "
            "for decimals, and no separator for thousands."
        )
    match = _AMOUNT.fullmatch(" ".join(value.lower().split()))
    if match is None or not math.isfinite(float(digits := match[1].replace("_", ""))):
        raise ValueError(f"{name}={value!r} is not an amount. Give one such as {examples}.")
    if match[2] in _UNITS and (parts := _MAY_BE_THOUSANDS.fullmatch(digits)):
        raise ValueError(
            f"{name}={value!r} is ambiguous: the point could mark decimals or thousands. Write "
            f"{parts[1]}{parts[2]} for thousands, or {digits}0 for decimals."
        )
    return int(digits) if digits.isdigit() else float(digits), match[2]

"""Amounts of memory, as people write them."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

_AMOUNT = re.compile(r"(\d+(?:[.,]\d*)?|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i?))?(?:b|bytes?)?")


def _as_bytes(value: Any) -> Any:
    if isinstance(value, float) and math.isfinite(value):
        return int(value)
    if not isinstance(value, str | bool):
        return value
    # A comma before three digits groups thousands; any other is a decimal comma.
    match = _AMOUNT.fullmatch(re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(value).strip().lower()[:64]))
    if match is None:
        raise ValueError("an amount of memory is a number with a unit, such as 2GB, 800MB or 1.5GiB")
    number, exponent, prefix, binary = match.groups("")
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return round(float(number.replace(",", ".") + exponent) * unit)


ByteSetting = Annotated[PositiveInt, BeforeValidator(_as_bytes)]
"""Bytes, given as a number or with a unit. GB is 10^9 bytes, and GiB is 2^30."""


def amount(count: float) -> str:
    """Bytes as text that `ByteSetting` reads, rounded up."""
    if count < 1e6:
        return f"{math.ceil(count)} bytes"
    return f"{math.ceil(count / 1e6)}MB" if count < 1e9 else f"{math.ceil(count / 1e7) / 100:g}GB"

"""Reads numbers as people write them."""

import fractions
import re
from typing import Any

_SUFFIXES = {"%": "1/100", "k": "1e3", "m": "1e6", "g": "1e9", "b": "1e9", "t": "1e12"}
_NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "μs": 1e3, "ms": 1e6, "s": 1e9}


def number(value: Any) -> Any:
    """Reads 0.25, 25%, 1/4, 3e8 and 300M."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if "," in text:
        raise ValueError(
            f"{value} has a comma. Write {value.replace(',', '.', 1)} for a decimal point, "
            f"or {value.replace(',', '')} for thousands"
        )
    scale = _SUFFIXES.get(text[-1:])
    numerator, slash, denominator = (text[:-1] if scale else text).partition("/")
    try:
        # Through float first, which bounds the exponent that Fraction has to expand.
        exact = fractions.Fraction(repr(float(numerator))) * fractions.Fraction(scale or 1)
        return float(exact / fractions.Fraction(repr(float(denominator))) if slash else exact)
    except (ValueError, ArithmeticError):
        raise ValueError(f"expected a number such as 0.25, 25% or 300M, found {value!r}") from None


def budget(value: Any) -> Any:
    """Reads a number, of which a percentage is at most 100. A time, such as 8ms, stays text."""
    if nanoseconds(value) is not None:
        return value
    amount = number(value)
    if isinstance(value, str) and value.strip().endswith("%") and amount > 1:
        raise ValueError(f"a share of the cost can be at most 100%, found {value}")
    return amount


def nanoseconds(value: Any) -> float | None:
    """Reads 8ms, 0.5 s and 250us, and returns None for what has no unit of time."""
    pattern = rf"(.*[\d.])\s*({'|'.join(_NANOSECONDS)})"
    found = re.fullmatch(pattern, value.strip().lower()) if isinstance(value, str) else None
    return None if found is None else number(found[1]) * _NANOSECONDS[found[2]]


def duration(time: float) -> str:
    """Formats nanoseconds."""
    unit = next((each for each in ("s", "ms", "µs") if time >= _NANOSECONDS[each]), "ns")
    return f"{time / _NANOSECONDS[unit]:.4g} {unit}"

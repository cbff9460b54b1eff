"""Reads numbers as people write them."""

import fractions
import re
from collections.abc import Mapping
from typing import Any

_SUFFIXES = {"%": "1/100", "k": "1e3", "m": "1e6", "g": "1e9", "b": "1e9", "t": "1e12"}
_NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "μs": 1e3, "ms": 1e6, "s": 1e9}
_BYTES = {"kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30, "bytes": 1}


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
    """Reads a number, of which a percentage is at most 100. A time or a size stays text."""
    if nanoseconds(value) is not None or byte_count(value) is not None:
        return value
    amount = number(value)
    if isinstance(value, str) and value.strip().endswith("%") and amount > 1:
        raise ValueError(f"a share of the cost can be at most 100%, found {value}")
    return amount


def nanoseconds(value: Any) -> float | None:
    """Reads 8ms, 0.5 s and 250us, and returns None for what has no unit of time."""
    return _in_unit(value, _NANOSECONDS)


def byte_count(value: Any) -> float | None:
    """Reads 40MB, 250 kB and 1MiB, and returns None for what has no unit of size."""
    return _in_unit(value, _BYTES)


def size(count: float) -> str:
    """Formats bytes."""
    unit = next((each for each in ("GB", "MB", "kB") if count >= _BYTES[each.lower()]), "bytes")
    return f"{count / _BYTES[unit.lower()]:.4g} {unit}"


def _in_unit(value: Any, units: Mapping[str, float]) -> float | None:
    pattern = rf"(.*[\d.])\s*({'|'.join(units)})"
    found = re.fullmatch(pattern, value.strip().lower()) if isinstance(value, str) else None
    return None if found is None else number(found[1]) * units[found[2]]


def duration(time: float) -> str:
    """Formats nanoseconds."""
    unit = next((each for each in ("s", "ms", "µs") if time >= _NANOSECONDS[each]), "ns")
    return f"{time / _NANOSECONDS[unit]:.4g} {unit}"

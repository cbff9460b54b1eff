"""Reads numbers as people write them."""

import fractions
from typing import Any

_SUFFIXES = {"%": "1/100", "k": "1e3", "m": "1e6", "g": "1e9", "b": "1e9", "t": "1e12"}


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
    """Reads a number, of which a percentage is at most 100."""
    amount = number(value)
    if isinstance(value, str) and value.strip().endswith("%") and amount > 1:
        raise ValueError(f"a share of the cost can be at most 100%, found {value}")
    return amount

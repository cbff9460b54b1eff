"""The errors that a user can cause, and helpers for their messages."""

import difflib
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# Controls, marks and overrides of direction, separators of lines, and bytes that were no UTF-8.
_UNPRINTABLE = re.compile(
    r"[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_KERAS_BOLD = re.compile(r"\x1b\[1m(.*?)\x1b\[0m", re.DOTALL)


def printable(text: object, keep_lines: bool = False) -> str:
    """Escapes what a terminal would act on. Every name from a model or a file is shown by this."""

    def escaped(found: re.Match[str]) -> str:
        if "\udc80" <= found[0] <= "\udcff":  # How Python holds a path's undecodable byte.
            return f"\\x{ord(found[0]) - 0xDC00:x}"
        return found[0] if keep_lines and found[0] == "\n" else ascii(found[0])[1:-1]

    return _UNPRINTABLE.sub(escaped, _KERAS_BOLD.sub(r"\1", str(text)))


class MorphtoolsError(ValueError):
    """A model, argument or file that morphtools cannot work with. The message says why."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep_lines=True)


class BudgetError(MorphtoolsError):
    """A budget below the lowest cost that the model can reach.

    Attributes:
        budget: The cost that was asked for, as an absolute number.
        lowest: The lowest cost possible.
    """

    def __init__(self, message: str, budget: float = 0, lowest: float = 0) -> None:
        super().__init__(message)
        self.budget = budget
        self.lowest = lowest


class RebuildError(MorphtoolsError):
    """A model whose channels can be chosen, but which cannot be built again without them.

    Attributes:
        structure: What `prune` would have kept, or None where it has not chosen.
    """

    def __init__(self, message: str, structure: Any = None) -> None:
        super().__init__(message)
        self.structure = structure


class OutOfMemoryError(MorphtoolsError):
    """A device ran out of memory, which says nothing of what the model's code can take."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest of `choices`, or else lists them."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(str(word), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Expected one of: {abridge(choices, 20)}."


def sentence(text: object) -> str:
    """Ends a text with a full stop, unless it has an end already, as a suggestion does."""
    return str(text) if str(text).endswith((".", "?")) else f"{text}."


def cause_of(error: BaseException) -> str:
    """Returns the line of a TensorFlow error that says what went wrong."""
    # It is the last one before the failed op's name, after pages of stack.
    lines = str(error).partition("[[")[0].partition("Registered devices")[0].strip().splitlines()
    return printable(lines[-1].strip())[:300] if lines else type(error).__name__


def first_line(error: BaseException | str) -> str:
    """Returns the start of an error's message. Keras wraps the real one in TypeErrors."""
    while isinstance(error, TypeError) and error.__context__ is not None:
        error = error.__context__
    return printable(str(error).strip().partition("\n")[0])[:400] or type(error).__name__


def abridge(names: Iterable[str], most: int = 3) -> str:
    """Joins names with commas, and counts those past the first `most`."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + rest


def amount(cost: float) -> str:
    """Formats a cost, which may be billions of FLOPs or a fraction of a nanosecond."""
    return f"{cost:,.0f}" if cost >= 1000 else f"{cost:.4g}"


def look_up(argument: str, name: str, table: Mapping[str, T]) -> T:
    """Returns `table[name]`, or raises an error that offers the nearest name."""
    if not isinstance(name, str) or name not in table:
        raise MorphtoolsError(f"Unknown {argument} {name!r}. {suggestion(name, table)}")
    return table[name]


def check_count(argument: str, value: object) -> None:
    """Raises unless `value` is a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise MorphtoolsError(f"{argument} must be a whole number of at least 1, found {value!r}.")


def check_amount(argument: str, value: object) -> None:
    """Raises unless `value` is a finite number that is not negative."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= float(value) < float("inf"):  # type: ignore[arg-type]
        raise MorphtoolsError(f"{argument} must be a number of at least 0, found {value!r}.")

"""Block patterns, such as `conv2d batch_norm? relu|relu6`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from morphtools.errors import suggestion
from morphtools.inspection.accelerator_steps import KINDS


class _Item(NamedTuple):
    kinds: frozenset[str]
    is_optional: bool
    repeats: bool

    @classmethod
    def parse(cls, word: str) -> "_Item":
        kinds = frozenset(map(known_kind, word.rstrip("?*").split("|")))
        return cls(kinds, word[-1] in "?*", word[-1] == "*")


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Steps in order. `a|b` is either, `?` makes one optional, and `*` allows any number."""

    text: str
    items: tuple[_Item, ...]

    @classmethod
    def parse(cls, written: Any) -> "Pattern":
        """Reads a pattern from text, or from a list of its steps."""
        parts = written if isinstance(written, list) else [written]
        if not all(isinstance(part, str) for part in parts) or not " ".join(parts).strip(" ,"):
            raise ValueError(f"expected steps such as `conv2d relu?`, found {written!r}")
        words = re.sub(r"\s*\|\s*", "|", " ".join(parts).lower()).replace(",", " ").split()
        return cls(" ".join(words), tuple(map(_Item.parse, words)))

    def distance(self, steps: Sequence[str]) -> int:
        """Returns how many steps must be added, dropped or changed for a match."""
        row = list(range(len(steps) + 1))
        for item in self.items:
            skip = 0 if item.is_optional else 1
            new = [row[0] + skip]
            for i, step in enumerate(steps):
                miss = step not in item.kinds
                insert = miss or not item.repeats
                new.append(min(row[i] + miss, row[i + 1] + skip, new[i] + insert))
            row = new
        return row[-1]

    def starts_with(self, step: str) -> bool:
        """Returns whether the pattern is for blocks that start with this step."""
        return step in self.items[0].kinds


def known_kind(word: object) -> str:
    """Returns a kind of step in its usual spelling, or raises."""
    kind = str(word).strip().lower().replace("-", "_")
    if kind not in KINDS:
        raise ValueError(f"unknown step {word!r}. {suggestion(kind, KINDS).rstrip('.')}")
    return kind

"""What the configurable functions and layers share: vanished tensors, and the lookup of widths."""

import collections
import enum
from collections.abc import Mapping
from typing import Any

from morphtools.errors import MorphtoolsError, suggestion

VANISHED = 0.0


def is_vanished(maybe_tensor: Any) -> bool:
    """Returns whether this stands for the output of a layer that has no channels left."""
    return maybe_tensor is None or (isinstance(maybe_tensor, float) and maybe_tensor == VANISHED)


class FallbackRule(enum.Enum):
    """The width of an op that the structure does not name: the caller's, a KeyError, or 0."""

    pass_through = "pass_through"
    strict = "strict"
    zero = "zero"


def to_rule(rule: FallbackRule | str) -> FallbackRule:
    """Accepts a rule or its name."""
    names = [each.value for each in FallbackRule]
    if not isinstance(rule, FallbackRule) and rule not in names:
        raise MorphtoolsError(f"Unknown fallback_rule {rule!r}. {suggestion(rule, names)}")
    return FallbackRule(rule)


def width_for(
    names: list[str], default: int, parameterization: Mapping[str, int], rule: FallbackRule
) -> tuple[str, int]:
    """Returns the first of an op's possible names that has a width, with that width."""
    found = {name: parameterization[name] for name in names if name in parameterization}
    if len(set(found.values())) > 1:
        raise KeyError(f"One layer is given several widths: {found}. Keep one of these keys.")
    if found:
        return next(iter(found.items()))
    if rule is FallbackRule.strict:
        raise KeyError(f"No width for {names[0]!r}. {suggestion(names[0], parameterization)}")
    return names[0], 0 if rule is FallbackRule.zero else default


def check_all_used(
    parameterization: Mapping[str, int], constructed_ops: collections.OrderedDict[str, int]
) -> None:
    """Raises if the structure names an op that the model, now built, never asked for."""
    for name in parameterization:
        if name not in constructed_ops:
            raise MorphtoolsError(
                f"The structure names {name!r}, but the model built no such op. "
                f"{suggestion(name, constructed_ops)}"
            )

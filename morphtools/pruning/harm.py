"""Warns of a cut that has ruined a model, and finds a budget that would not have."""

import dataclasses
import math
from collections.abc import Callable

from morphtools.cutting import dead_channels
from morphtools.cutting.cut import Cut
from morphtools.report.result import Result
from morphtools.selection.target import Target

_LARGE_SHIFT = 0.1
# A budget is sound if it goes no further than this share of the way to ruin.
_SOUND = 0.6
_MOST_TRIES = 4
_GIVE_DATA = (
    "Pass some examples as data=, to rank and refit on them, or train with morphtools.shrink."
)


def of_shift(shift: float, only_dead: bool) -> str:
    """Returns the warning for a cut that was compared on noise, or ""."""
    if only_dead and shift > dead_channels.NOTICEABLE_SHIFT:
        return (
            f"Removing the channels under threshold moved the outputs by {shift:.2g}, relative to "
            "their size. Leave threshold out, to remove only those that the outputs do not need."
        )
    if shift > _LARGE_SHIFT:
        return (
            f"The cut moved the outputs by {shift:.2g}, relative to their size, so the model has "
            f"probably lost much of its accuracy. {_GIVE_DATA}"
        )
    return ""


def of_budget(result: Result, target: Target, cut: Callable[[Target], Cut] | None) -> str:
    """Returns the warning for a cut whose fidelity is known, or "".

    Args:
        cut: Makes another cut with data, if there is any.
    """
    if not (ruin := result.fidelity.ruin()):
        return ""
    if cut is None:
        return f"{ruin} {_GIVE_DATA}"
    shares = {name: each.after / each.before for name, each in result.costs.items()}
    for _ in range(_MOST_TRIES if shares and result.judge else 0):
        assert result.judge is not None
        shares = {name: math.ceil(100 * math.sqrt(share)) / 100 for name, share in shares.items()}
        budget = shares if len(shares) > 1 else shares[target.costs[0]]
        other = dataclasses.replace(target, budget=budget, cost=target.costs[0])
        found = cut(other).fidelity_by(result.judge)
        if found.harm[key := max(found.harm, key=lambda each: found.harm[each])] <= _SOUND:
            return (
                f"{ruin} A budget of {budget} keeps it, with {key} at {found[key]:.2f}. For less, "
                "train with morphtools.shrink."
            )
    beyond = f"Even a budget of {max(shares.values())} harms it. " if shares else ""
    return f"{ruin} {beyond}Keep more channels, pass more data, or train with morphtools.shrink."

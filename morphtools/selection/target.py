"""What a cut aims for."""

import dataclasses
import numbers
from collections.abc import Mapping

from morphtools._util import amounts
from morphtools.errors import MorphtoolsError, check_count

# One budget, or one for each of several costs, by name. Text is such as "8ms" or "40MB".
Budget = float | str | Mapping[str, float | str]

# The size of a file, which only `prune` can tell.
BYTES = "bytes"
_IN_NANOSECONDS = ("time", "latency")


@dataclasses.dataclass(frozen=True)
class Target:
    """A budget, and the widths that layers may have under it.

    Attributes:
        budget: Up to 1 a share of the cost, above 1 absolute. None removes only dead channels.
        cost: What a single budget counts.
        round_to: Layers that shrink keep a multiple of this many channels.
        min_width: Layers that shrink keep at least this many channels.
        factor: Whether layers may also be factored, where data ranks the channels. None leaves it
            to the caller.
    """

    budget: Budget | None = None
    cost: str = "flops"
    round_to: int = 1
    min_width: int = 1
    factor: bool | None = None

    def __post_init__(self) -> None:
        check_count("round_to", self.round_to)
        check_count("min_width", self.min_width)
        if not isinstance(self.factor, bool | None):
            raise MorphtoolsError(f"factor must be True or False, found {self.factor!r}.")
        if isinstance(self.budget, Mapping) and not self.budget:
            raise MorphtoolsError(
                'Expected budgets such as {"flops": 0.5, "params": 0.4}, found none.'
            )
        for name in self.costs if self.budget is not None else ():
            self.budget_of(name)  # Now, because a cost may take minutes to measure.

    def budget_of(self, cost: str) -> float:
        """Returns the budget of one of `costs` as a number: a share, or in the cost's unit."""
        given = self.budget[cost] if isinstance(self.budget, Mapping) else self.budget
        try:
            kind = "size"
            size = amounts.byte_count(given)
            kind = "time"
            time = amounts.nanoseconds(given)
        except ValueError as error:
            raise MorphtoolsError(f"The budget {given!r} is no {kind}: {error}.") from None
        if size is not None and cost != BYTES:
            raise MorphtoolsError(
                f'The budget {given!r} is a size, but the cost is {cost!r}. Choose cost="bytes".'
            )
        if size is not None and size <= 1:
            raise MorphtoolsError(f"A budget of bytes must be above 1, found {given!r}.")
        if time is None:
            return size or checked(given)
        if cost not in _IN_NANOSECONDS:
            raise MorphtoolsError(
                f'The budget {given!r} is a time, but the cost is {cost!r}. Choose cost="time".'
            )
        if time <= 1:
            raise MorphtoolsError(f"A budget of time must be above 1ns, found {given!r}.")
        return time

    @property
    def costs(self) -> list[str]:
        """The costs that are bounded. The first is the one that results report."""
        if not isinstance(self.budget, Mapping):
            return [self.cost]
        return sorted(self.budget, key=lambda name: name != self.cost)

    def describe_widths(self) -> str:
        """Returns words such as " with round_to=8" for a message, or "" for the defaults."""
        rules = {"round_to": self.round_to, "min_width": self.min_width}
        listed = " and ".join(f"{name}={value}" for name, value in rules.items() if value > 1)
        return listed and f" with {listed}"


def checked(budget: object) -> float:
    """Returns a budget that is a number above 0, and raises for any other."""
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not float(budget) > 0:
        raise MorphtoolsError(
            "budget must be a share of the cost, above 0 and up to 1, or an absolute cost "
            f"above 1. Found {budget!r}."
        )
    return float(budget)

"""What a cut aims for."""

import dataclasses
from collections.abc import Mapping

from morphtools.errors import MorphtoolsError, check_count

# One budget, or one for each of several costs, by name.
Budget = float | Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Target:
    """A budget, and the widths that layers may have under it.

    Attributes:
        budget: Up to 1 a share of the cost, above 1 absolute. None removes only dead channels.
        cost: What a single budget counts.
        round_to: Layers that shrink keep a multiple of this many channels.
        min_width: Layers that shrink keep at least this many channels.
    """

    budget: Budget | None = None
    cost: str = "flops"
    round_to: int = 1
    min_width: int = 1

    def __post_init__(self) -> None:
        check_count("round_to", self.round_to)
        check_count("min_width", self.min_width)
        if isinstance(self.budget, Mapping) and not self.budget:
            raise MorphtoolsError(
                'Expected budgets such as {"flops": 0.5, "params": 0.4}, found none.'
            )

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

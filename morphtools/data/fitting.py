"""The arguments that `shrink` has in common with `fit`."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from morphtools.errors import MorphtoolsError, check_count


@dataclasses.dataclass(frozen=True)
class Fitting:
    """Each has the meaning that Keras gives it."""

    callbacks: Sequence[Any] = ()
    class_weight: Mapping[int, float] | None = None
    sample_weight: Any = None
    validation_split: float = 0.0
    validation_steps: int | None = None
    validation_freq: int | Sequence[int] = 1
    shuffle: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.validation_split, numbers.Real) or not (
            0 <= self.validation_split < 1
        ):
            raise MorphtoolsError(
                f"validation_split must be a share from 0 up to 1, found {self.validation_split!r}."
            )
        if self.validation_steps is not None:
            check_count("validation_steps", self.validation_steps)
        frequency = self.validation_freq
        for each in frequency if isinstance(frequency, list | tuple) else [frequency]:
            check_count("validation_freq", each)
        if self.shuffle not in (True, False):
            raise MorphtoolsError(f"shuffle must be True or False, found {self.shuffle!r}.")
        weights = self.class_weight
        if weights is not None and not (
            isinstance(weights, Mapping)
            and all(isinstance(key, numbers.Integral) and key >= 0 for key in weights)
            and all(isinstance(value, numbers.Real) for value in weights.values())
        ):
            raise MorphtoolsError(
                "class_weight must map class numbers to weights, as {0: 1.0, 1: 5.0} does. Found "
                f"{weights!r}."
            )

    def validates_after(self, epoch: int) -> bool:
        """Returns whether the epoch with this index ends with a validation."""
        if isinstance(self.validation_freq, list | tuple):
            return epoch + 1 in self.validation_freq
        return (epoch + 1) % self.validation_freq == 0  # type: ignore[operator]

    def identity(self) -> dict[str, Any]:
        """Returns what a resumed run must have the same."""
        weights = {int(key): float(value) for key, value in (self.class_weight or {}).items()}
        return {"class_weight": str(dict(sorted(weights.items()))), "shuffle": bool(self.shuffle)}

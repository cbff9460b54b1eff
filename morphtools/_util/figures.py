"""Numbers that were measured on a sample, each with its 95% interval."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special

Interval = tuple[float, float]

_Z, _TAIL, _RESAMPLES = 1.959964, 0.025, 2000
# Resamples of fewer values often have no spread.
_FEWEST_TO_RESAMPLE = 12
# Resamples that miss a single large value would stretch an interval without end.
_MOST_ERRORS = 10


class Figure(float):
    """A float that knows how sure it is.

    Attributes:
        examples: How many it was measured on.
        interval: Holds the value on all such examples, 19 times in 20.
        is_share: Whether it counts hits among trials, as an accuracy does.
        draws: The pseudo-values that the interval comes from, for a paired comparison.
    """

    examples: int
    interval: Interval
    is_share: bool
    draws: tuple[float, ...]

    def __new__(
        cls,
        value: float,
        examples: int = 0,
        interval: Interval = (-math.inf, math.inf),
        is_share: bool = False,
        draws: Sequence[float] = (),
    ) -> "Figure":
        made = super().__new__(cls, value)
        made.examples, made.is_share, made.draws = examples, is_share, tuple(draws)
        made.interval = float(min(interval[0], value)), float(max(interval[1], value))
        return made

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (float(self),)


def intervals_of(found: Mapping[str, float]) -> dict[str, list[Any]]:
    """Returns what JSON would drop of some figures, for `with_intervals`."""
    return {
        k: [e.examples, e.interval, e.is_share] for k, e in found.items() if isinstance(e, Figure)
    }


def with_intervals(found: Mapping[str, float], rest: Mapping[str, list[Any]]) -> dict[str, float]:
    """Makes figures again of numbers that were stored."""
    return {key: Figure(each, *rest[key]) if key in rest else each for key, each in found.items()}


def wilson(share: float, trials: float) -> Interval:
    """Returns the score interval of a binomial share (Wilson, 1927)."""
    spread = _Z * math.sqrt(max(share * (1 - share), 0) / trials + (_Z / trials / 2) ** 2)
    centre, scale = share + _Z**2 / trials / 2, 1 + _Z**2 / trials
    return max((centre - spread) / scale, 0), min((centre + spread) / scale, 1)


def standard_error(draws: Sequence[float] | np.ndarray) -> float:
    """Returns that of the mean of independent values."""
    return float(np.std(draws, ddof=1) / math.sqrt(len(draws))) if len(draws) > 1 else math.inf


def around(value: float, draws: np.ndarray, bounds: Interval = (-math.inf, math.inf)) -> Interval:
    """Returns a studentized bootstrap interval, which allows for the long tail of a loss."""
    error, count = standard_error(draws), len(draws)
    if not math.isfinite(error):
        return bounds
    low = -(high := scipy.special.stdtrit(count - 1, 1 - _TAIL))
    if count >= _FEWEST_TO_RESAMPLE and error > 0:
        again = np.random.default_rng(0).choice(draws, (_RESAMPLES, count))
        errors = np.maximum(again.std(1, ddof=1) / math.sqrt(count), 1e-3 * error)
        low, high = np.quantile((again.mean(1) - draws.mean()) / errors, [_TAIL, 1 - _TAIL])
        low, high = max(low, -_MOST_ERRORS), min(high, _MOST_ERRORS)
    return max(value - high * error, bounds[0]), min(value - low * error, bounds[1])


def pseudo_values(whole: float, without: Callable[[int], float], groups: int) -> np.ndarray:
    """Returns the jackknife's (Tukey, 1958), given a statistic and the same without each group."""
    left = [without(group) for group in range(groups)] if groups > 1 else [whole]
    return groups * whole - (groups - 1) * np.array(left)


def of_running(values: Sequence[float], sizes: Sequence[int]) -> Figure:
    """Returns a metric's last value, given its running value after each batch of these sizes."""
    seen, running = np.cumsum(sizes), np.array(values, float)
    value, count = float(running[-1]), int(seen[-1])
    # For a mean these are each batch's sum. For another metric they are what the batch adds.
    added = np.diff(seen * running, prepend=0)
    draws = value + (added - value * np.array(sizes)) / np.mean(sizes)
    draws = draws[np.isfinite(draws)]
    are_whole = np.abs(added - np.round(added)) < 1e-6 * seen
    is_share = bool((are_whole & (added > -0.5) & (added < np.array(sizes) + 0.5)).all())
    interval = wilson(value, count) if is_share else around(value, draws)
    return Figure(value, count, interval, is_share, draws.tolist())

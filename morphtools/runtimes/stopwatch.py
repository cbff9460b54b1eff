"""Times calls on a noisy machine: they take turns, so that a slow spell hits all of them."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Call = Callable[[], object]
Clock = Callable[[], float]

# A model's turn lasts at least this long, so that a quick one runs with warm caches.
_TURN_SECONDS, _MOST_REPEATS = 0.02, 200
_LEAST_TURNS, _LEAST_SECONDS, _MOST_SECONDS = 9, 1.0, 6.0
_PRECISION = 0.005
_LEAST_OP_ROUNDS, _MOST_OP_ROUNDS, _OP_SECONDS = 7, 40, 0.6


class Reading(NamedTuple):
    """A median, and its spread: half the distance between the quartiles of the turns."""

    value: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Reading":
        low, middle, high = np.percentile(samples, [25, 50, 75])
        return cls(float(middle), float(high - low) / 2)


def thread_clock() -> Clock:
    """Returns this thread's CPU clock, which other processes disturb less, if it is a fine one."""
    ticks = np.diff([time.thread_time() for _ in range(20)])
    return time.thread_time if (ticks > 0).mean() > 0.8 else time.perf_counter


def seconds(call: Call, clock: Clock) -> Reading:
    """Times a model."""
    return _until_precise(lambda: _turn(call, clock), clock)


def ratio(call: Call, reference: Call, clock: Clock) -> Reading:
    """Returns a model's time over that of another, which runs before and after each turn."""
    last = _turn(reference, clock)

    def sample() -> float:
        nonlocal last
        before, taken, last = last, _turn(call, clock), _turn(reference, clock)
        return 2 * taken / (before + last)

    return _until_precise(sample, clock)


def side_by_side(calls: Sequence[Call], clock: Clock) -> np.ndarray:
    """Returns the seconds of each of many ops. Each runs after the others, as in a model."""
    rounds: list[list[float]] = []
    end = clock() + _OP_SECONDS
    while len(rounds) < _LEAST_OP_ROUNDS or (len(rounds) < _MOST_OP_ROUNDS and clock() < end):
        rounds.append([_once(call, clock) for call in calls])
    # Noise only ever adds time.
    return np.percentile(rounds, 25, axis=0)


def _until_precise(sample: Callable[[], float], clock: Clock) -> Reading:
    start, samples = clock(), [sample() for _ in range(_LEAST_TURNS)]
    while True:
        reading, spent = Reading.of(samples), clock() - start
        # The standard error of the median of normal samples.
        is_precise = 1.86 * reading.spread / len(samples) ** 0.5 <= _PRECISION * reading.value
        if spent >= _MOST_SECONDS or (is_precise and spent >= _LEAST_SECONDS):
            return reading
        samples.append(sample())


def _turn(call: Call, clock: Clock) -> float:
    times = [_once(call, clock)]
    while sum(times) < _TURN_SECONDS and len(times) < _MOST_REPEATS:
        times.append(_once(call, clock))
    return float(np.median(times[1:] or times))


def _once(call: Call, clock: Clock) -> float:
    start = clock()
    call()
    return max(clock() - start, 1e-9)

"""Times functions side by side."""

import gc
import statistics
import time
from collections.abc import Callable


def medians(*functions: Callable[[], object], rounds: int = 5) -> list[float]:
    """Returns each function's median seconds, taking turns, after one round to warm up."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times, strict=True):
            gc.collect()  # So that none pays for the garbage of another.
            start = time.perf_counter()
            function()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]

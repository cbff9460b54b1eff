"""Times functions side by side."""

import gc
import os
import statistics
import time
from collections.abc import Callable


def medians(
    *functions: Callable[[], object],
    rounds: int = 5,
    clock: Callable[[], float] = time.perf_counter,
    collects: bool = True,
) -> list[float]:
    """Returns each function's median seconds, taking turns, after one round to warm up."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times, strict=True):
            if collects:
                gc.collect()  # So that none pays for the garbage of another.
            start = clock()
            function()
            taken.append(clock() - start)
    return [statistics.median(taken[1:]) for taken in times]


def use_one_thread() -> None:
    """Call it before NumPy or TensorFlow is imported."""
    names = "OMP_NUM_THREADS OPENBLAS_NUM_THREADS TF_NUM_INTEROP_THREADS TF_NUM_INTRAOP_THREADS"
    os.environ.update(dict.fromkeys(names.split(), "1"))

"""`shrink`'s epochs, without distillation, against those of a plain `fit` of the same net."""

import statistics
import time
from typing import Any
from unittest import mock

import keras
import numpy as np

import morphtools as mt
from configs import fashion_mnist
from morphtools.trainer.run import Run

_STEPS, _EPOCHS = 422, 3


def main() -> None:
    """Follows each of `shrink`'s calls from the host with as many steps of `fit`."""
    size, rng = fashion_mnist.BATCH_SIZE, np.random.default_rng(0)
    data = rng.random((_STEPS * size, 28, 28, 1), "float32"), rng.integers(10, size=_STEPS * size)
    plain, given = (fashion_mnist.fit(fashion_mnist.resnet(), _first(data, 2), 1) for _ in range(2))
    plain.fit(*_first(data, 2), size, verbose=0)
    # By loop, for each call: its steps, its seconds, and those of `fit`.
    calls: dict[Any, list[tuple[int, float, float]]] = {}
    advance = Run.advance

    def taking_turns(run: Run, loop: Any, *rest: Any) -> bool:
        step, start = run.state.step, time.perf_counter()
        has_ended_epoch = advance(run, loop, *rest)
        seconds, steps = time.perf_counter() - start, run.state.step - step
        calls.setdefault(loop, []).append((steps, seconds, steps * _fit_step(plain, data, steps)))
        return has_ended_epoch

    with mock.patch.object(Run, "advance", taking_turns):
        mt.shrink(given, data, 0.25, _EPOCHS, distill=False, batch_size=size, verbose=False)
    # The first call of each loop traces it, as the first step of `fit` does.
    sums = [np.sum(each[1:], 0) for each in calls.values()]
    for label, (steps, own, fit) in zip(
        ("before the cut", "after it", "whole run"), [*sums, sum(sums)], strict=True
    ):
        print(f"{label}: {steps:.0f} steps, {own:.1f} s / {fit:.1f} s = {own / fit:.2f}")


def _first(data: tuple[np.ndarray, ...], steps: int) -> tuple[np.ndarray, ...]:
    return tuple(each[: steps * fashion_mnist.BATCH_SIZE] for each in data)


def _fit_step(model: keras.Model, data: tuple[np.ndarray, ...], steps: int) -> float:
    """Returns the mean seconds of a step inside `fit`, without what starting it takes."""
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    model.fit(*_first(data, steps + 1), fashion_mnist.BATCH_SIZE, callbacks=[clock], verbose=0)
    return statistics.mean(np.diff(ends))


if __name__ == "__main__":
    main()

"""Measures `Pruner` with its defaults, in CPU time on one thread.

Each model has a process of its own, for its memory.
"""

import argparse
import functools
import itertools
import pathlib
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks import timing
from benchmarks.one_shot import BUDGETS, rows, store

WAYS = {True: "morphtools", False: "channels only"}
_PROMPT, _WRITTEN, _WINDOWS = 16, 32, 4


def measure(folder: pathlib.Path, name: str, factor: bool) -> None:
    timing.use_one_thread()
    import morphtools as mt
    from benchmarks import pretrained
    from morphtools.outputs.fidelity import Judge

    task = pretrained.TASKS[name](folder)
    data, is_language_model = task.calibration, task.metric == "perplexity"

    def predict() -> float:
        if not is_language_model:
            return _timed(lambda: task.model.predict(data, verbose=0))[1]
        # All its logits would fill the memory, and each batch takes the same time.
        batch = {name: each[:_WINDOWS] for name, each in data.items()}
        seconds = _timed(lambda: [task.model.predict_on_batch(batch).size for _ in range(4)])[1]
        return seconds * len(data["token_ids"]) / _WINDOWS / 4

    predict()
    pruner, before = mt.Pruner(task.model, data=data, verbose=False), predict()
    if not rows(way="original", model=name):
        store(way="original", model=name, share=1.0, value=task.measure(task.model, task.test))
    judging, judge = list[float](), Judge.measure

    def timed_judge(*arguments: Any) -> Any:
        found, seconds = _timed(lambda: judge(*arguments))
        judging.append(seconds)
        return found

    for budget in BUDGETS[name]:
        with _Memory() as memory, mock.patch.object(Judge, "measure", timed_judge):
            result, seconds = _timed(functools.partial(pruner.prune, budget, factor=factor))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        # The machine's speed drifts, so the first call has a `predict` on either side.
        warm = (before + predict()) / 2 if budget == BUDGETS[name][0] else None
        if is_language_model:
            _check_generate(result.model, task.test[0]["token_ids"])
        store(
            way=WAYS[factor],
            model=name,
            budget=budget,
            share=result.cost_after / result.cost_before,
            value=task.measure(result.model, task.test),
            factored=len(result.structure.ranks),
            fidelity={key: [each, *each.interval] for key, each in result.fidelity.items()},
            warnings=len(result.warnings),
            litert_share=_on_litert(task.model, result.model) if name == "resnet18" else None,
            seconds=round(seconds, 1),
            fidelity_seconds=round(sum(judging), 1),
            predict_seconds=warm and round(warm, 1),
            peak_gb=round(peak, 2),
            gb_in_each_tenth=memory.tenths(),
        )
        del result, judging[:]


def _on_litert(model: Any, small: Any) -> float:
    """Returns the ratio of two image models' times on one thread, as they take turns."""
    from morphtools.frontend import dispatch
    from morphtools.options import Options
    from morphtools.runtimes.bench import Bench

    bench = Bench(dispatch.flatten(model, (224, 224, 3)), Options(runtime="litert"), "")
    return round(bench.share([0], lambda: small).value, 3)


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return function(), time.process_time() - start


class _Memory(threading.Thread):
    """Reads the resident memory each second, on Linux."""

    def __enter__(self) -> "_Memory":
        self._readings, self._is_over = list[float](), threading.Event()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self.join()

    def run(self) -> None:
        while not self._is_over.wait(1):
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            self._readings.append(pages * resource.getpagesize() / 2**30)

    def tenths(self) -> list[float]:
        """Returns the most in each tenth of the time."""
        count = len(self._readings)
        parts = (self._readings[i * count // 10 : (i + 1) * count // 10] for i in range(10))
        return [round(max(part, default=0), 2) for part in parts]


def _check_generate(model: Any, tokens: Any) -> None:
    """Asserts that `generate` writes what the plain forward pass would."""
    import numpy as np

    mask = np.arange(_WRITTEN)[None] < _PROMPT
    model.compile(sampler="greedy")
    prompt = {"token_ids": tokens[:1, :_WRITTEN] * mask, "padding_mask": mask}
    written = model.generate(prompt, stop_token_ids=None)["token_ids"]
    logits = model({"token_ids": written, "padding_mask": np.ones_like(written)})
    assert (np.argmax(logits, -1) == np.roll(written, -1))[0, _PROMPT:-1].all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of the data sets")
    parser.add_argument("--only", choices=BUDGETS, help="one model")
    parser.add_argument("--no_factor", action="store_true", help="remove channels only")
    arguments = parser.parse_args()
    if arguments.only:
        return measure(arguments.data, arguments.only, not arguments.no_factor)
    for factor, name in itertools.product(WAYS, BUDGETS):
        if not rows(way=WAYS[factor], model=name):
            command = ["-m", "benchmarks.one_shot.ours", str(arguments.data), "--only", name]
            subprocess.run([sys.executable, *command, *["--no_factor"] * (not factor)], check=True)


if __name__ == "__main__":
    main()

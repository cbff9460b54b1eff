"""Measures `prune(data=)` with its defaults. Each call has a process of its own, for its memory."""

import argparse
import pathlib
import resource
import subprocess
import sys
import time

from benchmarks.one_shot import BUDGETS, rows, store

_PROMPT, _WRITTEN = 16, 32


def measure(folder: pathlib.Path, name: str, budget: float, examples: int | None) -> None:
    import keras
    import numpy as np

    import morphtools as mt
    from benchmarks import pretrained

    task = pretrained.TASKS[name](folder)
    data = task.train[0][:examples] if examples else task.calibration

    def predict() -> float:
        start = time.perf_counter()
        if isinstance(data, dict):  # All the logits of a language model would fill the memory.
            for first in range(0, len(data["token_ids"]), 8):
                task.model.predict_on_batch({k: v[first : first + 8] for k, v in data.items()})
        else:
            task.model.predict(data, verbose=0)
        return time.perf_counter() - start

    start = time.perf_counter()
    result = mt.prune(task.model, budget, data=data, verbose=False)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if not rows(way="original", model=name):
        store(way="original", model=name, share=1.0, value=task.measure(task.model, task.test))
    if name == "distilgpt2":
        ids = task.test[0]["token_ids"][:1, :_WRITTEN].copy()
        mask = np.arange(_WRITTEN)[None] < _PROMPT
        result.model.compile(sampler="greedy")
        prompt = {"token_ids": ids * mask, "padding_mask": mask}
        written = result.model.generate(prompt, stop_token_ids=None)["token_ids"]
        logits = result.model({"token_ids": written, "padding_mask": np.ones_like(written)})
        assert (keras.ops.argmax(logits, -1).numpy() == np.roll(written, -1))[0, _PROMPT:-1].all()
    store(
        way="morphtools",
        model=name,
        budget=budget,
        examples=examples,
        share=result.cost_after / result.cost_before,
        value=task.measure(result.model, task.test),
        seconds=round(seconds, 1),
        predict_seconds=round(predict(), 1),
        peak_gb=round(peak, 2),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of the data sets")
    parser.add_argument("--only", help="one run, as MODEL,BUDGET or MODEL,BUDGET,EXAMPLES")
    arguments = parser.parse_args()
    if arguments.only:
        name, budget, *count = arguments.only.split(",")
        return measure(arguments.data, name, float(budget), int(count[0]) if count else None)
    runs = [(name, budget, None) for name, budgets in BUDGETS.items() for budget in budgets]
    # A tenth of the calibration data, and ten times it, show how time and memory grow.
    for name, budget, examples in [*runs, ("resnet18", 0.5, 50), ("distilbert", 0.3, 5120)]:
        if not rows(way="morphtools", model=name, budget=budget, examples=examples):
            run = ",".join(str(each) for each in (name, budget, examples) if each)
            command = ["-m", "benchmarks.one_shot.ours", str(arguments.data), "--only", run]
            subprocess.run([sys.executable, *command], check=True)


if __name__ == "__main__":
    main()

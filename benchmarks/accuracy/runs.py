"""Carries out one run on one core, unless it is stored already. By itself, it is for tuning:

python -m benchmarks.accuracy.runs shrink resnet 0.25 0 '{"learning_rate": 0.003}'
"""

import json
import os
import pathlib
import subprocess
import sys
import time
from typing import Any, NamedTuple

FINAL = pathlib.Path("benchmarks/data/accuracy.jsonl")
TUNING = pathlib.Path("benchmarks/data/accuracy_tuning.jsonl")

_ONE_THREAD = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


class Run(NamedTuple):
    """What settles a result. `options` is JSON."""

    method: str
    net: str
    budget: float
    seed: int
    options: str = "{}"


def stored(path: pathlib.Path = FINAL) -> dict[Run, dict[str, Any]]:
    """Returns the results so far."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = [json.loads(line) for line in lines]
    return {
        Run(*(row[key] for key in Run._fields[:-1]), json.dumps(row["options"])): row
        for row in rows
    }


def result(run: Run, path: pathlib.Path = FINAL) -> dict[str, Any]:
    """Returns a run's result, from a process of its own if it is new."""
    if run not in stored(path):
        command = [sys.executable, "-m", "benchmarks.accuracy.runs", *map(str, run)]
        subprocess.run([*command, *["--final"] * (path == FINAL)], check=True)
    return stored(path)[run]


def forget(methods: list[str]) -> None:
    """Removes the results of these methods, so that they are measured anew."""
    for path in filter(pathlib.Path.exists, (FINAL, TUNING)):
        lines = path.read_text().splitlines(True)
        path.write_text("".join(x for x in lines if json.loads(x)["method"] not in methods))


def _carry_out(run: Run, is_final: bool) -> None:
    os.environ.update(dict.fromkeys(_ONE_THREAD, "1"))
    from benchmarks.accuracy import methods, setting
    from configs import fashion_mnist

    options, start = json.loads(run.options), time.monotonic()
    outcome = methods.METHODS[run.method](run.net, run.budget, run.seed, **options)
    row = run._asdict() | {
        "options": options,
        "seconds": round(time.monotonic() - start),
        "flops": round(outcome.flops / setting.flops(fashion_mnist.NETS[run.net][0]()), 5),
        "validation": outcome.accuracy(setting.data()[1]),
    }
    print(row, flush=True)
    if is_final:
        row["test"] = outcome.accuracy(fashion_mnist.read("t10k"))
    path = FINAL if is_final else TUNING
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(row | dict(outcome.details)) + "\n")


if __name__ == "__main__":
    method, net, budget, seed, *rest = (each for each in sys.argv[1:] if each != "--final")
    _carry_out(Run(method, net, float(budget), int(seed), *rest), "--final" in sys.argv)

"""`shrink`, with its defaults, on pretrained models. Needs the `hub` extra.

    python -m benchmarks.pretrained_shrinking DATA [resnet18] [distilbert]

A finished run is stored and not repeated, and a broken one goes on from its last checkpoint.
"""

import argparse
import json
import pathlib
import shutil
import time
from typing import Any, NamedTuple

import keras

import morphtools as mt
from benchmarks import pretrained

RESULTS = pathlib.Path("benchmarks/data/pretrained_shrinking.jsonl")
_CHECKPOINTS = pathlib.Path("runs/pretrained_shrinking")


class Case(NamedTuple):
    """What `shrink` is asked for."""

    budget: float
    epochs: int
    has_labels: bool


CASES = {"resnet18": Case(0.7, 10, False), "distilbert": Case(0.15, 1, True)}


def measure(name: str, data: pathlib.Path, options: dict[str, Any]) -> dict[str, Any]:
    """Returns one run's row. Its seconds are those since it last started."""
    case, task = CASES[name], pretrained.TASKS[name](data)
    keras.utils.set_random_seed(0)
    folder = _CHECKPOINTS / "-".join([name, *(f"{k}={v}" for k, v in options.items())])
    train, start = task.train if case.has_labels else task.calibration, time.monotonic()
    arguments = {"budget": case.budget, "epochs": case.epochs, **options}
    result = mt.shrink(task.model, train, checkpoint_dir=folder, **arguments)
    row = {
        "model": name,
        "options": options,
        "seconds": round(time.monotonic() - start),
        "flops": round(result.cost_after / result.cost_before, 4),
        "validation": task.measure(result.model, task.validation) if case.has_labels else None,
        "test": task.measure(result.model, task.test),
        "history": result.history,
    }
    with RESULTS.open("a") as file:
        file.write(json.dumps(row) + "\n")
    shutil.rmtree(folder)
    return row


def main() -> None:
    """Prints a line for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--options", type=json.loads, default={}, help="for shrink, as JSON")
    given = parser.parse_args()
    stored = list(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else []
    for name in given.models:
        found = [row for row in stored if (row["model"], row["options"]) == (name, given.options)]
        row = found[-1] if found else measure(name, given.data, given.options)
        print(f"{name}: {row['test']:.2f}% at {row['flops']:.1%} of the FLOPs, {row['seconds']} s")


if __name__ == "__main__":
    main()

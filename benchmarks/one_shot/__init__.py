"""Prunes pretrained models from unlabelled data, beside Torch-Pruning: `make bench-one-shot`."""

import json
import pathlib
from typing import Any

RESULTS = pathlib.Path(__file__).parents[1] / "data" / "one_shot.jsonl"
# The first budget of each model is timed with its measuring.
BUDGETS: dict[str, tuple[Any, ...]] = {
    "resnet18": (0.7, 0.5, 0.35),
    "distilbert": (0.3, 0.5, 0.15, {"params": 0.3}),
    "distilgpt2": (0.85, 0.74),
    "smollm2": (0.85,),
}


def rows(**wanted: Any) -> list[dict[str, Any]]:
    """Returns the stored results that have these entries."""
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return [row for row in map(json.loads, lines) if wanted.items() <= row.items()]


def store(**row: Any) -> None:
    """Adds one result, so that a benchmark that was stopped need not repeat it."""
    print(row, flush=True)
    with RESULTS.open("a") as file:
        file.write(json.dumps(row) + "\n")

"""Carries out the runs that are not stored yet, prints the table, and draws the README's plot."""

import argparse
import concurrent.futures
import json
import statistics
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from benchmarks.accuracy.runs import TUNING, Run, forget, result

BUDGETS = (0.5, 0.25, 0.1)
PLOT = "docs/accuracy.svg"

_THREE_SEEDS = {"resnet": (1.0, 0.25), "depthwise": (1.0, 0.1)}
# The rate of each method unless it is given another, and those that a rival chooses from.
_USUAL_RATE = 0.01
_RATES = {
    "narrower": (0.01, 0.03, 0.1),
    "morphnet": (0.01, 0.03, 0.1),
    "torch_pruning": (0.003, 0.01, 0.03),
}

# By a row's label, its method and options.
_Rows = dict[str, tuple[str, dict[str, Any]]]
_OURS: _Rows = {
    "morphtools.shrink": ("shrink", {}),
    "Narrower net": ("narrower", {}),
}


def rows(net: str) -> _Rows:
    """Returns who competes on a net."""
    if net != "resnet":
        return _OURS
    chosen = _best_of_torch_pruning()
    return _OURS | {
        "MorphNet's procedure": ("morphnet", {}),
        "Torch-Pruning": ("torch_pruning", chosen | {"distill": False}),
        "Torch-Pruning, distilled": ("torch_pruning", chosen),
    }


def _best_of_torch_pruning() -> dict[str, Any]:
    """Returns the pruner, with or without its epoch of sparsity training, that validates best."""
    tried = [
        {"pruner": pruner, "distill": True, "sparse_epochs": epochs}
        for pruner in ("bn_scale", "group_norm")
        for epochs in (0, 1)
    ]

    def accuracy(options: dict[str, Any]) -> float:
        run = Run("torch_pruning", "resnet", 0.25, 0, json.dumps(options))
        return result(run, TUNING)["validation"]

    return max(tried, key=accuracy)


def trials_of(net: str, budget: float, method: str, options: dict[str, Any]) -> list[Run]:
    """Returns a rival's first seed at each of its rates. `shrink` has only its defaults."""
    rates = [
        {} if rate == _USUAL_RATE else {"learning_rate": rate} for rate in _RATES.get(method, ())
    ]
    return [Run(method, net, budget, 0, json.dumps(options | rate)) for rate in rates or [{}]]


def runs_of(net: str, budget: float, method: str, options: dict[str, Any]) -> list[Run]:
    """Returns the runs of one cell of the table, at the rate that validates best."""
    best = max(trials_of(net, budget, method, options), key=lambda run: result(run)["validation"])
    return [best._replace(seed=seed) for seed in range(3 if budget in _THREE_SEEDS[net] else 1)]


def _lines(net: str) -> Iterator[tuple[str, list[list[dict[str, Any]]]]]:
    for label, row in rows(net).items():
        yield label, [list(map(result, runs_of(net, budget, *row))) for budget in BUDGETS]


def _seeds(net: str) -> list[dict[str, Any]]:
    return [result(run) for run in runs_of(net, 1.0, "seed", {})]


def _mean(results: list[dict[str, Any]], key: str = "test") -> float:
    return statistics.mean(each[key] for each in results)


def _cell(results: list[dict[str, Any]]) -> str:
    values = [each["test"] for each in results]
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    rate = results[0]["options"].get("learning_rate", _USUAL_RATE)
    chosen = f", at {rate:g}" if results[0]["method"] in _RATES else ""
    return f"{_mean(results):.2f}{spread} ({_mean(results, 'flops'):.1%}{chosen})"


def _print_table(net: str) -> None:
    print(f"\n| {net}: seed {_cell(_seeds(net))} | {' | '.join(f'{b:.0%}' for b in BUDGETS)} |")
    print("|---" * (len(BUDGETS) + 1) + "|")
    for label, cells in _lines(net):
        print(f"| {label} | {' | '.join(map(_cell, cells))} |")


def _draw() -> None:
    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (label, cells), marker in zip(_lines("resnet"), "os^vD", strict=True):
        points = [100 * _mean(cell, "flops") for cell in cells], list(map(_mean, cells))
        axes.plot(*points, marker=marker, label=label, linewidth=2.5 if marker == "o" else 1.2)
    axes.axhline(_mean(_seeds("resnet")), color="grey", linestyle=":", label="The full seed net")
    axes.set(xscale="log", xlabel="FLOPs, in percent of the seed's", ylabel="Test accuracy, %")
    axes.set_title("A small ResNet on Fashion-MNIST")
    axes.set_xticks([100 * each for each in BUDGETS], [f"{100 * each:g}" for each in BUDGETS])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(PLOT, metadata={"Date": None})


def main() -> None:
    """Runs each on one thread. With only some of the cells it prints those, and draws nothing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", default=list(_THREE_SEEDS), choices=_THREE_SEEDS)
    parser.add_argument("--budgets", nargs="+", type=float, default=list(BUDGETS))
    parser.add_argument("--methods", nargs="+", help="by default all")
    parser.add_argument("--anew", nargs="+", default=[], help="methods whose results are dropped")
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    forget(given.anew)
    with concurrent.futures.ThreadPoolExecutor(given.jobs) as pool:
        list(pool.map(_seeds, given.nets))
        cells = [
            (net, budget, *row)
            for net in given.nets
            for row in (
                _OURS if {*(given.methods or [""])} <= {"shrink", "narrower"} else rows(net)
            ).values()
            for budget in given.budgets
            if row[0] in (given.methods or row)
        ]
        for find in (trials_of, runs_of):
            list(pool.map(result, [run for cell in cells for run in find(*cell)]))
    if given.methods or len(given.nets) < len(_THREE_SEEDS) or set(given.budgets) != set(BUDGETS):
        for cell in cells:
            print(*cell, _cell(list(map(result, runs_of(*cell)))))
        return
    for net in given.nets:
        _print_table(net)
    _draw()


if __name__ == "__main__":
    main()

"""Carries out the runs that are not stored yet, prints the table, and draws the README's plot."""

import concurrent.futures
import json
import statistics
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from benchmarks.accuracy.runs import TUNING, Run, result, stored

BUDGETS = (0.5, 0.25, 0.1)
PLOT = "docs/accuracy.svg"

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


def runs_of(net: str, budget: float, method: str, options: dict[str, Any]) -> list[Run]:
    """Returns the runs of one cell of the table."""
    seeds = range(3) if net == "resnet" and budget in (1.0, 0.25) else range(1)
    return [Run(method, net, budget, seed, json.dumps(options)) for seed in seeds]


def _lines(net: str) -> Iterator[tuple[str, list[list[dict[str, Any]]]]]:
    done = stored()
    for label, row in rows(net).items():
        yield label, [[done[run] for run in runs_of(net, budget, *row)] for budget in BUDGETS]


def _seeds(net: str) -> list[dict[str, Any]]:
    return [result(run) for run in runs_of(net, 1.0, "seed", {})]


def _mean(results: list[dict[str, Any]], key: str = "test") -> float:
    return statistics.mean(each[key] for each in results)


def _cell(results: list[dict[str, Any]]) -> str:
    values = [each["test"] for each in results]
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{_mean(results):.2f}{spread} ({_mean(results, 'flops'):.1%})"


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
    """Runs two at a time, each on one thread."""
    nets = ("resnet", "depthwise")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(_seeds, nets))
        cells = [(net, b, *row) for net in nets for row in rows(net).values() for b in BUDGETS]
        list(pool.map(result, [run for cell in cells for run in runs_of(*cell)]))
    for net in nets:
        _print_table(net)
    _draw()


if __name__ == "__main__":
    main()

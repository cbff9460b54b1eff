"""Prunes one small net of each of several KerasHub families. Run it with `make sweep`.

Each reaches 60% of its FLOPs, keeps its class, reloads, generates and trains a step. Its zeroed
channels leave with the outputs unchanged.
"""

import argparse
import warnings

import keras

import morphtools as mt
from tests.hub import checks, families


def prunable_share(name: str, full: float) -> float:
    model, _, shape = families.build(name)
    try:
        mt.prune(model, 1e-12, input_shape=shape)
    except mt.BudgetError as error:
        return 1 - error.lowest / full
    raise AssertionError("A budget of nearly nothing was met.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(families.FAMILIES))
    warnings.filterwarnings("ignore", "The cut moved the outputs")
    print("| Family | Score | Can be pruned | FLOPs left |")
    print("|---|---|---|---|")
    for name in parser.parse_args().names:
        result = checks.cut_and_check(name)
        checks.check_zeroed_channels_leave(name)
        share, left = prunable_share(name, result.cost_before), result.cost_after
        print(
            f"| {name} | {result.score} | {share:.1%} | {left / result.cost_before:.1%} |",
            flush=True,
        )
        keras.backend.clear_session()


if __name__ == "__main__":
    main()

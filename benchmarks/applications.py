"""Prunes one net of each keras.applications family, and a transformer. Run it with `make sweep`.

Each is pruned to half its FLOPs, reloaded in a process that never imports morphtools, trained for
one step there, and timed against its seed. The other costs are checked for meeting their budgets.
"""

import argparse
import subprocess
import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf

import morphtools as mt
from benchmarks.timing import medians
from tests import kit
from tests.pruning import applications

_BATCH = 8
_TRAIN_ONE_STEP = """
import sys, keras, numpy as np
model = keras.saving.load_model(sys.argv[1])
model.compile("sgd", "mse", run_eagerly=True)
x = np.random.default_rng(0).uniform(size=(2, *model.input_shape[1:]))
before = model.trainable_weights[-1].numpy()
loss = model.train_on_batch(x, np.eye(2, model.output_shape[-1]))
assert np.isfinite(loss) and (model.trainable_weights[-1].numpy() != before).any()
assert "morphtools" not in sys.modules
"""


def lowest_share(model: keras.Model, score: str) -> float:
    try:
        mt.prune(model, 1e-12, score=score)
    except mt.BudgetError as error:
        return error.lowest / kit.count_flops(model)
    raise AssertionError("A budget of nearly nothing was met.")


def largest_gap(model: keras.Model, score: str) -> float:
    """Returns the furthest that any cost lands under a budget of 70%, as a share of the seed's."""
    results = [mt.prune(model, 0.7, cost, score) for cost in ("params", "activations", "latency")]
    gaps = [(each.budget - each.cost_after) / each.cost_before for each in results]
    assert min(gaps) >= 0, gaps
    return max(gaps)


def speed_up(model: keras.Model, small: keras.Model) -> float:
    x = tf.constant(kit.inputs_for(model, _BATCH))
    seed, pruned = (tf.function(each, autograph=False) for each in (model, small))
    before, after = medians(lambda: seed(x).numpy(), lambda: pruned(x).numpy())
    return before / after


def row(name: str) -> str:
    model, score = applications.build(name)
    result = mt.prune(model, 0.5, score=score, round_to=8)
    assert result.cost_after == kit.count_flops(result.model) <= kit.count_flops(model) / 2
    with tempfile.TemporaryDirectory() as folder:
        result.model.save(f"{folder}/small.keras")
        command = [sys.executable, "-c", _TRAIN_ONE_STEP, f"{folder}/small.keras"]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    share = result.cost_after / result.cost_before
    gap = np.maximum(0.5 - share, largest_gap(model, score))
    return (
        f"| {name} | {score} | {1 - lowest_share(model, score):.1%} | {share:.2%} | {gap:.3%} | "
        f"{speed_up(model, result.model):.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(applications.SCORES))
    print("| Net | Score | Can be pruned | FLOPs left | Largest gap | Speed-up |")
    print("|---|---|---|---|---|---|")
    for name in parser.parse_args().names:
        print(row(name), flush=True)
        keras.backend.clear_session()


if __name__ == "__main__":
    main()

"""Counts how often a `max_drop` with no labels holds on fresh examples."""

import warnings

import keras
import numpy as np

import morphtools as mt

MAX_DROP, TOLERATED, RUNS = 0.02, 0.03, 20
_CLASSES, _FEATURES, _FRESH = 10, 16, 50_000
# Under 1,600 the same examples choose and report. From there on, half of them do each.
_SIZES = 500, 2000


def examples(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns overlapping Gaussian classes."""
    centres = np.random.default_rng(0).normal(size=(_CLASSES, _FEATURES))
    rng = np.random.default_rng([seed, 1])
    y = rng.integers(_CLASSES, size=count)
    return (centres[y] + rng.normal(size=(count, _FEATURES))).astype("float32"), y


def main() -> None:
    warnings.simplefilter("ignore")
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    last = keras.layers.Dense(_CLASSES, "softmax")
    model = keras.Sequential([keras.Input((_FEATURES,)), *hidden, last])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*examples(8192, 0), batch_size=64, epochs=8, verbose=0)
    fresh = examples(_FRESH, 1)[0]
    answers = np.argmax(model(fresh), 1)
    for size in _SIZES:
        losses, shares = [], []
        for run in range(RUNS):
            data = examples(size, 2 + run)[0]
            result = mt.prune(model, data=data, max_drop=MAX_DROP, verbose=False)
            losses.append(np.mean(np.argmax(result.model(fresh), 1) != answers))
            shares.append(result.cost_after / result.cost_before)
        print(
            f"From {size} examples, {np.sum(np.array(losses) <= TOLERATED)} of {RUNS} runs lose at "
            f"most {TOLERATED}. The median loses {np.median(losses):.3f} and the worst "
            f"{max(losses):.3f}, at a median of {np.median(shares):.0%} of the FLOPs.",
            flush=True,
        )


if __name__ == "__main__":
    main()

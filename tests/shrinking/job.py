"""A `morphtools shrink` process for tests, which can be told where to die.

Usage: job.py CONFIG RECORD [FUNCTION CALLS]. It kills itself at that call of that function, and
otherwise writes the weights that it ended with, and the files that it wrote, to RECORD.
"""

import json
import os
import pathlib
import pkgutil
import signal
import sys

import keras
import numpy as np

from morphtools.cli import main
from morphtools.shrinking import shrink


def model():
    layers = keras.layers
    body = [
        layers.Dense(16, name="a"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Dropout(0.1),
    ]
    body += [layers.Dense(16, name="b"), layers.BatchNormalization(), layers.Dense(2, name="out")]
    net = keras.Sequential([keras.Input((6,)), *body])
    net.compile("sgd", "mse", metrics=["mae"])
    return net


def data():
    x = np.random.default_rng(0).normal(size=(128, 6)).astype("float32")
    return x, x[:, :2]


def examples():
    return data()[0]


def wrap(name, before=lambda *_: None, after=lambda _: None):
    owner, _, attribute = name.rpartition(".")
    original = getattr(pkgutil.resolve_name(owner), attribute)

    def wrapped(*args, **kwargs):
        before(*args)
        result = original(*args, **kwargs)
        after(result)
        return result

    setattr(pkgutil.resolve_name(owner), attribute, wrapped)


if __name__ == "__main__":
    config, record, *death = sys.argv[1:]
    notes = {"writes": 0}
    if death:
        calls = iter(range(int(death[1]) - 1))
        wrap(
            death[0], lambda *_: next(calls, None) is None and os.kill(os.getpid(), signal.SIGKILL)
        )
    for writer in ("tensorflow:train.CheckpointManager.save", "morphtools._util.files.write_json"):
        wrap(writer, lambda *_: notes.update(writes=notes["writes"] + 1))
    wrap(
        f"{shrink.__name__}.carry_out",
        after=lambda result: notes.update(
            kept=result.structure.kept, weights=[w.tolist() for w in result.model.get_weights()]
        ),
    )
    status = main.main(["shrink", config])
    pathlib.Path(record).write_text(json.dumps(notes))
    sys.exit(status)

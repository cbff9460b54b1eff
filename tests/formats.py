"""Writes a model in each format that `load` reads."""

import contextlib
import io
import pathlib

import tensorflow as tf

FORMATS = [
    ("keras", "keras"),
    ("keras", "h5"),
    ("keras", "export"),
    ("tf_keras", "keras"),
    ("tf_keras", "h5"),
    ("tf_keras", "legacy"),
    ("tf_keras", "plain"),
]


def write(model, kind, folder):
    path = pathlib.Path(folder, f"a model.{kind}")
    if kind == "export":
        with contextlib.redirect_stdout(io.StringIO()):
            model.export(str(path))
    elif kind == "plain":
        tf.saved_model.save(model, str(path))
    elif kind == "legacy":
        model.save(str(path), save_format="tf")
    else:
        model.save(str(path))
    return path

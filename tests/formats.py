"""Writes a model in each format that `load` reads."""

import contextlib
import io
import json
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


def outline(content):
    """Returns the keys and types of JSON content, without its values."""
    if isinstance(content, dict):
        return {key: outline(value) for key, value in content.items()}
    return [outline(each) for each in content[:1]] if isinstance(content, list) else type(content)


def stored_outline(name):
    return outline(json.loads((pathlib.Path(__file__).parent / "samples" / name).read_text()))

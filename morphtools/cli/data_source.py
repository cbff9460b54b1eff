"""Gets the data that a run config or a flag names."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util.files import Location
from morphtools.cli import user_functions
from morphtools.cli.config import Function, RunConfig, read_source
from morphtools.data.arrays import as_parts
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.readers import user_files

# The training data, and the held-out data or None, as `prune` and `shrink` take them.
Splits = tuple[Nest, Nest]


def unlabelled(flag: str, model: Model, rescale: float) -> Nest:
    """Returns the examples of `--data`: its training split, if it has splits."""
    return _read(_source("--data", flag), model, rescale, labelled=False)[0]


def held_out(flag: str, model: Model, rescale: float) -> Nest:
    """Returns the examples of `--validation_data`, with any labels: its held-out split, if any."""
    source = _source("--validation_data", flag)
    train, others = _read(source, model, rescale, labelled=None, needs_training=False)
    return train if others is None else others


def _source(name: str, flag: str) -> Location | Function:
    try:
        return read_source(flag, None)
    except ValueError as error:
        raise MorphtoolsError(f"{name}: {error}.") from error


def _read(source: Location | Function, model: Model, rescale: float, **options: Any) -> Splits:
    if rescale != 1 and isinstance(source, Function):
        raise MorphtoolsError(
            f"rescale is for files of images or arrays. Leave it out, or scale {source} itself."
        )
    if not isinstance(source, Function):
        return user_files.read(source, model, rescale, **options)
    data = user_functions.call(source)
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    return tuple(data) if is_pair and isinstance(data[0], tuple | tf.data.Dataset) else (data, None)


def load_data(config: RunConfig, model: Model) -> Splits:
    """Returns the data of a run config, with the share held out that it asks for."""
    data, validation = _read(config.data, model, config.rescale)
    if not config.validation_split:
        return data, validation
    if validation is not None:
        raise MorphtoolsError(
            f"{config.data} has validation data of its own. Remove validation_split."
        )
    if not isinstance(data, tuple | list):
        raise MorphtoolsError(
            f"validation_split needs arrays. Have {config.data} return (train, validation)."
        )
    data = as_parts(data, str(config.data))
    order = np.random.default_rng(config.seed).permutation(len(keras.tree.flatten(data)[0]))
    held_out, rest = np.split(order, [max(1, round(len(order) * config.validation_split))])

    def select(indices: np.ndarray) -> Nest:
        return keras.tree.map_structure(lambda rows: rows.select(indices), data)

    return select(rest), select(held_out)

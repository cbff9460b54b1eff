"""Unlabelled examples, as checked batches of the tensors that a model is called with."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from morphtools.calibration import sources
from morphtools.errors import MorphtoolsError, cause_of
from morphtools.frontend import input_shapes
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest

_MOST_HELD_OUT, _CHECKED_AT_ONCE = 64, 64


class Batch(NamedTuple):
    """Rows of one pool. After the first `size` they repeat, so that all batches are as large."""

    pool: sources.Pool
    rows: np.ndarray
    size: int
    is_held_out: bool


class Examples:
    """The examples for one model.

    Attributes:
        fixed_batch_size: The only batch size that the model takes, if there is one.

    Raises:
        MorphtoolsError: The data is empty, is not finite, or does not fit the model's inputs.
    """

    def __init__(self, model: Model, data: Any) -> None:
        self._model = model
        self._declared = None
        if libraries.is_layer_graph(model):
            self._declared = libraries.of(model).input_structure(model)
        inputs = [] if self._declared is None else keras.tree.flatten(self._declared)
        self.fixed_batch_size = next((x.shape[0] for x in inputs if x.shape and x.shape[0]), None)
        has_preprocessor = getattr(model, "preprocessor", None) is not None
        self._preprocess = getattr(model, "preprocess_samples", None) if has_preprocessor else None
        count = 1 if self._preprocess else len(inputs) or input_shapes.input_count(model)
        self._pools = sources.read(data, count, np.random.default_rng(0))
        self.count = sum(len(pool.rows) for pool in self._pools)
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()
        for pool in self._pools:
            for rows in np.array_split(pool.rows, math.ceil(len(pool.rows) / _CHECKED_AT_ONCE)):
                self._sample = self._tensors(pool, rows)
                self._check(keras.tree.flatten(self._sample), rows)

    def specs(self, batch_size: int, leaves_open: bool = False) -> Nest:
        """Returns the specs of a batch. A size that varies is left open, or is the largest."""

        def spec(tensor: tf.Tensor, *shapes: tuple[int, ...]) -> tf.TensorSpec:
            sizes = zip(*shapes, strict=True)
            shape = [None if leaves_open and len(set(each)) > 1 else max(each) for each in sizes]
            return tf.TensorSpec([batch_size, *shape], tensor.dtype)

        specs = map(spec, keras.tree.flatten(self._sample), *self._shapes)
        return keras.tree.pack_sequence_as(self._sample, list(specs))

    @property
    def held_out(self) -> int:
        """How many examples are never fitted, so that they can tell how good a fit is."""
        return min(_MOST_HELD_OUT, max(self.count // 10, min(self.count // 4, 8), 1))

    def batches(self, size: int) -> list[Batch]:
        """Returns the batches, those that are held out first."""
        is_held_out = np.random.default_rng(0).permutation(self.count) < self.held_out
        ends = np.cumsum([len(pool.rows) for pool in self._pools])
        masks = np.split(is_held_out, ends[:-1])

        def of(held_out: bool) -> Iterator[Batch]:
            for pool, mask in zip(self._pools, masks, strict=True):
                rows = pool.rows[mask == held_out]
                for part in (rows[start : start + size] for start in range(0, len(rows), size)):
                    yield Batch(pool, np.resize(part, size), len(part), held_out)

        return [*of(True), *of(False)]

    def tensors(self, batch: Batch) -> Nest:
        """Returns what the model is called with."""
        return self._tensors(batch.pool, batch.rows)

    def _tensors(self, pool: sources.Pool, rows: np.ndarray) -> Nest:
        given = keras.tree.map_structure(_to_tensor, pool.take(rows))
        if self._preprocess and not self._is_preprocessed(given):
            try:
                given = keras.utils.unpack_x_y_sample_weight(self._preprocess(given))[0]
            except (TypeError, ValueError, tf.errors.OpError) as error:
                raise MorphtoolsError(
                    f"The model's preprocessor does not take data: {cause_of(error)}"
                ) from error
        if self._declared is None:
            return given
        pairs = zip(keras.tree.flatten(self._declared), self._in_order(given), strict=True)
        return keras.tree.pack_sequence_as(self._declared, [_fitted(*pair) for pair in pairs])

    def _is_preprocessed(self, given: Nest) -> bool:
        is_keyed = isinstance(given, Mapping) and isinstance(self._declared, Mapping)
        return is_keyed and set(self._declared or ()) <= set(given)

    def _in_order(self, given: Nest) -> list[tf.Tensor]:
        inputs = keras.tree.flatten(self._declared)
        names = [each.name.partition(":")[0] for each in inputs]
        if isinstance(given, Mapping):
            names = sorted(self._declared) if isinstance(self._declared, Mapping) else names
            if not set(names) <= set(given):
                raise MorphtoolsError(f"The model's inputs are {names}. data has {sorted(given)}.")
            given = [given[name] for name in names]
        if len(found := keras.tree.flatten(given)) != len(inputs):
            raise MorphtoolsError(
                f"The model has {len(inputs)} inputs, {names}, and data has {len(found)}."
            )
        return found

    def _check(self, tensors: list[tf.Tensor], rows: np.ndarray) -> None:
        self._shapes.add(tuple(tuple(each.shape[1:]) for each in tensors))
        if len({tuple(map(len, shapes)) for shapes in self._shapes}) > 1:
            raise MorphtoolsError(f"The examples in data differ in rank: {sorted(self._shapes)}.")
        for tensor in tensors:
            _check_finite(tensor, rows)


def _check_finite(tensor: tf.Tensor, rows: np.ndarray | None = None) -> None:
    if tensor.dtype.is_floating and len(bad := np.argwhere(~tf.math.is_finite(tensor).numpy())):
        where = "" if rows is None else f", as in example {rows[bad[0, 0]]}"
        raise MorphtoolsError(f"data holds NaN or infinity{where}. Remove or fill in such values.")


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    is_double = array.dtype == np.float64
    try:
        return tf.convert_to_tensor(array.astype(keras.config.floatx()) if is_double else array)
    except (TypeError, ValueError) as error:
        raise MorphtoolsError(f"data must hold numbers or texts: {cause_of(error)}") from error


def _fitted(declared: Any, tensor: tf.Tensor) -> tf.Tensor:
    """Gives a batch the type of one of the model's inputs, and checks its shape."""
    shape, name = tf.TensorShape(declared.shape), declared.name.partition(":")[0]
    dtype = tf.as_dtype(declared.dtype)
    if (dtype == tf.string) != (tensor.dtype == tf.string):
        raise MorphtoolsError(f"Input {name!r} takes {dtype.name}. data has {tensor.dtype.name}.")
    found = tuple(tensor.shape[1:])
    # Keras, too, adds or drops a last axis of size 1.
    if shape.rank == tensor.shape.rank + 1 and shape[-1] == 1:
        tensor = tensor[..., None]
    elif shape.rank == tensor.shape.rank - 1 > 0 and tensor.shape[-1] == 1:
        tensor = tensor[..., 0]
    if not shape[1:].is_compatible_with(tensor.shape[1:]):
        raise MorphtoolsError(
            f"Input {name!r} takes examples of shape {tuple(shape[1:])}, and those in data have "
            f"the shape {found}. The first axis runs over the examples, and a dataset is batched."
        )
    if dtype.is_integer:
        _check_finite(tensor)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)

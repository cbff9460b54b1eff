"""A model's twin in the child, which is trusted once it has given the model's own outputs."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
import tensorflow as tf

from morphtools.data import model_inputs
from morphtools.errors import MorphtoolsError, sentence
from morphtools.frontend import input_shapes, keras_adapter
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.on_jax import child, parcel, tasks

# Of an output's largest magnitude. The backends round half precision at different places.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1
_OPEN_SIZES = (32, 224, 8, 1)


class Twin:
    """Is made with the first task, follows the model's weights, and outlives any one child."""

    def __init__(self, model: Model, input_shape: Any = None) -> None:
        if not isinstance(model, keras.Model):
            hint = " Load it with morphtools.load first." * isinstance(model, str)
            raise MorphtoolsError(
                f"Under the JAX backend morphtools takes a Keras 3 model, found "
                f"{type(model).__name__}.{hint or ' For others, set KERAS_BACKEND=tensorflow.'}"
            )
        keras_adapter.check_model(model)
        self.model, self._input_shape, self._key = model, input_shape, child.new_key()
        self._child: child.Child | None = None
        self._digest = ""

    def call(self, task: Callable[..., Any], *args: object) -> Any:
        """Returns `task(home, *args)`, where `home` is the twin's `tasks.Home`."""
        worker = child.current()
        synchronize(self.model)
        digest = libraries.digest(self.model)
        if worker is not self._child:
            self._send(worker)
        elif digest != self._digest:
            worker.call(tasks.at, self._key, tasks.set_weights, self.model.get_weights())
        self._child, self._digest = worker, digest
        return worker.call(tasks.at, self._key, task, *args)

    def _send(self, worker: child.Child) -> None:
        model, own = self.model, list[np.ndarray]()
        x = _inputs(model, self._input_shape)
        worker.keep_for(self, self._key)
        with tempfile.TemporaryDirectory() as folder:
            sent = parcel.Parcel.of(model, os.path.join(folder, "model.keras"))
            runs = worker.call(
                tasks.settle, self._key, sent, x, meanwhile=lambda: own.extend(_outputs(model, x))
            )
        if isinstance(runs, str):
            raise parcel.calls_jax(model) or MorphtoolsError(
                f"Model {model.name!r} cannot be built and run on TensorFlow, where it is "
                f"analysed: {sentence(runs.replace(sent.path, 'It'))} Its classes must be written "
                "with keras.ops, and load from what they save."
            )
        _compare(model, own, *runs)


def synchronize(model: Any) -> None:
    """During `fit` a model's variables are empty, until they are asked for like this."""
    model.jax_state_sync()


def _outputs(model: Any, x: Nest) -> list[np.ndarray]:
    # A TPU or a GPU would round the inputs of each product.
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(model.stateless_call)(*state_of(model), x)[0]
    return [np.asarray(each) for each in keras.tree.flatten(outputs) if each is not None]


def state_of(model: Any) -> list[list[jax.Array]]:
    parts = model.trainable_variables, model.non_trainable_variables
    return [[variable.value for variable in part] for part in parts]


def _inputs(model: Any, input_shape: Any) -> Nest:
    """Returns a made-up batch. Sizes that only the data would settle get a value that runs."""
    try:
        return _filled(input_shapes.input_specs(model, input_shape), model)
    except MorphtoolsError:
        if input_shape is not None or model_inputs.declared(model) is None:
            raise
        for size in _OPEN_SIZES:
            shapes = [[each or size for each in x.shape[1:]] for x in model.inputs]
            x = _filled(input_shapes.input_specs(model, shapes), model)
            try:
                jax.eval_shape(model.stateless_call, *state_of(model), x)
            except (TypeError, ValueError):
                continue
            return x
        raise


def _filled(specs: Nest, model: Model) -> Nest:
    rng = np.random.default_rng(0)

    def draw(spec: tf.TensorSpec) -> np.ndarray:
        if spec.dtype == tf.string:
            raise MorphtoolsError(f"Model {model.name!r} takes texts, which JAX cannot run on.")
        is_float = spec.dtype.is_floating
        values = rng.uniform(size=spec.shape) if is_float else np.ones(spec.shape)
        return np.asarray(values, spec.dtype.as_numpy_dtype)

    return keras.tree.map_structure(draw, specs)


def _compare(model: Model, own: list[np.ndarray], *runs: list[np.ndarray]) -> None:
    """Two runs of the twin show how far a layer that samples moves the outputs by itself."""
    is_half = any("16" in str(each.compute_dtype) for each in libraries.sublayers(model))
    problem = "" if len(own) == len(runs[0]) else "another number of outputs"
    for ours, theirs, again in zip(own, *runs, strict=False):
        if ours.shape != theirs.shape:
            problem = f"an output of shape {theirs.shape} in place of {ours.shape}"
        elif ours.size and ours.dtype.kind not in "biu":
            a, b, c = (np.nan_to_num(each.astype(float)) for each in (ours, theirs, again))
            size = max(np.abs(a).max(), 1e-30)
            error = (np.abs(a - b).max() - 10 * np.abs(b - c).max()) / size
            if error > (_HALF_TOLERANCE if is_half else _TOLERANCE):
                problem = f"outputs that differ by {error:.2g}, relative to their size"
    if problem:
        raise MorphtoolsError(
            f"Built from its config on TensorFlow, where it is analysed, model {model.name!r} "
            f"gives {problem}. Its get_config must hold all that its call depends on, and its code "
            "must do the same under both backends."
        )

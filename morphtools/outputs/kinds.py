"""Finds what each output is, by looking at its values and by trying the loss on them."""

import enum
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest

# The loss on real labels, given a tensor for each output.
WholeLoss = Callable[[Sequence[tf.Tensor]], float]


class Kind(enum.Enum):
    """What an output holds. Classes run along its last axis."""

    NUMBERS = enum.auto()
    PROBABILITIES = enum.auto()
    LOGITS = enum.auto()
    # Each entry is the logit of an answer of its own, which is yes or no.
    BINARY_LOGITS = enum.auto()


def of(model: Model, outputs: Nest, whole_loss: WholeLoss | None = None) -> list[Kind]:
    """Returns the kind of each of a batch's outputs, in the order of `keras.tree.flatten`.

    Without `whole_loss`, each output's compiled loss is tried on labels that are made up.
    """
    flat, losses = keras.tree.flatten(outputs), _losses(model, outputs)

    def kind(index: int, output: tf.Tensor) -> Kind:
        if not output.dtype.is_floating or not output.shape.rank:
            return Kind.NUMBERS
        values, loss = np.asarray(output, np.float32), _OwnLoss(model, losses[index])
        if values.ndim > 1 and values.shape[-1] > 1 and values.size:
            if values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=0.02):
                return Kind.PROBABILITIES
            if values.max() <= 0 and np.allclose(np.exp(values).sum(-1), 1, atol=0.02):
                return Kind.LOGITS
            # A softmax alone does not mind one number being added to all of its inputs.
            step = values.std() + 1
            if whole_loss is None:
                is_softmax = loss.is_of_a_softmax(values[:1], step)
            else:
                shifted = [*flat[:index], output + tf.cast(step, output.dtype), *flat[index + 1 :]]
                is_softmax = _are_close(whole_loss(shifted), whole_loss(flat))
            if is_softmax:
                return Kind.LOGITS
        return Kind.BINARY_LOGITS if loss.is_of_a_sigmoid(values[:1].shape) else Kind.NUMBERS

    return [kind(*each) for each in enumerate(flat)]


def may_be_logits(model: Model, outputs: Nest) -> list[bool]:
    """Says of each output whether nothing tells it from logits: no loss, and not its values."""

    def is_open(output: tf.Tensor, loss: object) -> bool:
        if loss is not None or not output.dtype.is_floating or (output.shape.rank or 0) < 2:
            return False
        values = np.asarray(output, np.float32)
        are_units = np.allclose(np.linalg.norm(values, axis=-1), 1, atol=0.02)
        return values.shape[-1] > 1 and not (are_units or (values >= 0).all())

    return list(map(is_open, keras.tree.flatten(outputs), _losses(model, outputs)))


def _losses(model: Model, outputs: Nest) -> list[object]:
    keys = sorted(outputs) if isinstance(outputs, Mapping) else ()
    compiled = (libraries.of(model).compile_arguments(model) or {}).get("loss")
    return libraries.for_each_output(model, compiled, len(keras.tree.flatten(outputs)), keys)


class _OwnLoss:
    """The compiled loss of one output. It gives NaN for labels or values that it does not take."""

    def __init__(self, model: Model, given: object) -> None:
        self._given, self._losses = given, libraries.of(model).LIBRARY.losses

    def __call__(self, labels: np.ndarray, values: np.ndarray) -> float:
        try:
            # Outside a replica, a loss of tf_keras refuses to reduce.
            function = getattr(loss := self._losses.get(self._given), "call", loss)
            return float(np.mean(function(tf.constant(labels), tf.constant(values))))
        except Exception:  # There is none, or it is the user's and may fail in any way.
            return np.nan

    def is_of_a_softmax(self, values: np.ndarray, step: float) -> bool:
        worst = values.argmin(-1)
        one_hot = (worst[..., None] == np.arange(values.shape[-1])).astype("float32")
        for labels in (worst, one_hot):
            plain, shifted = self(labels, values), self(labels, values + np.float32(step))
            is_lower = self(labels, values + np.float32(step) * one_hot) < plain
            if is_lower and _are_close(shifted, plain):
                return True
        return False

    def is_of_a_sigmoid(self, shape: tuple[int, ...]) -> bool:
        """Such a loss is even in yes and no, and still falls beyond a value of 1."""
        ones = np.ones(shape, np.float32)
        yes, no = self(ones, 2 * ones), self(0 * ones, -2 * ones)
        return yes < self(ones, ones) < self(ones, 0 * ones) and _are_close(yes, no)


def _are_close(first: float, second: float) -> bool:
    return bool(np.isclose(first, second, rtol=0.02, atol=1e-6))

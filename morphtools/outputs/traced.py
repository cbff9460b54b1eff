"""The outputs of a trace, and the positions in them that are padding."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from morphtools.data.examples import Minibatch
from morphtools.errors import MorphtoolsError
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Value
from morphtools.keras_compat.protocols import Nest
from morphtools.outputs import gradient_paths, kinds, padding
from morphtools.outputs.kinds import Kind
from morphtools.outputs.repeatable import Repeatable

_LINKS = {"Softmax": Kind.LOGITS, "Sigmoid": Kind.BINARY_LOGITS}


class Output(NamedTuple):
    """One of a model's outputs: tensors of its trace, or their values.

    Attributes:
        compared: The output, or the logits before a softmax or a sigmoid, which do not saturate.
        returned: The output as the model returns it, or 0 for the scores behind a decision.
        weights: To be broadcast over the output: 0 at padding, and otherwise 1.
    """

    compared: tf.Tensor
    returned: tf.Tensor
    weights: tf.Tensor


class Outputs:
    """Describes what a trace returns.

    Args:
        batches: Examples that show where the padding is. Without them every position counts.

    Attributes:
        returned: All that the model returns.
        compared: Those that are real numbers and depend on the inputs, then the scores behind
            decisions.
        masks: As (example, position), false at padding.
    """

    def __init__(self, graph: KerasGraph, batches: Sequence[Minibatch] = ()) -> None:
        self._graph, self.interpreter = graph, Repeatable(graph)
        self.returned = [graph.tensors[value] for value in graph.ends[1]]
        self._own = [at for at, value in enumerate(graph.ends[1]) if _is_comparable(value)]
        self._hidden = gradient_paths.open_up(self.returned)
        own = [self.returned[at] for at in self._own]
        if not own and not self._hidden:
            raise MorphtoolsError(
                f"Model {graph.name!r} has no output of real numbers to compare. Prune a model "
                "that ends in its scores."
            )

        def run(inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            return self.interpreter.function([*own, *self._hidden])(inputs)

        self.masks = padding.masks(graph, batches, run) if batches else []
        with self.interpreter.graph.as_default():
            shown = [*own, *(tf.zeros(()) for _ in self._hidden)]
            self.compared = [
                Output(_maker(t).inputs[0] if self.link(t) else t, returned, self.weights(t))
                for t, returned in zip([*own, *self._hidden], shown, strict=True)
            ]

    def link(self, tensor: tf.Tensor) -> Kind | None:
        """Returns the kind of logits that a tensor is made from. One column is never a softmax."""
        kind = _LINKS.get(_maker(tensor).type)
        return None if kind is Kind.LOGITS and tensor.shape[-1] == 1 else kind

    def weights(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns a tensor of the trace that is 0 where another one is padding."""
        shape, rank = tensor.shape, tensor.shape.rank or 0
        fits = [m for m in self.masks if rank > 2 and m.shape.as_list() == [*shape[:2]]]
        with self.interpreter.graph.as_default():
            if not fits:
                return tf.ones(())
            real = tf.cast(tf.reduce_all(fits, 0), tf.float32)
            return real[(...,) + (None,) * (rank - 2)]

    def kinds(self, values: Sequence[tf.Tensor]) -> list[Kind]:
        """Returns the kind of each of `compared`, given one batch's values of `returned`."""
        found = kinds.of(self._graph.model, self.nested(values))
        own = [self.link(self.returned[at]) or found[at] for at in self._own]
        ranked = (
            Kind.LOGITS if gradient_paths.are_ranked(t) else Kind.NUMBERS for t in self._hidden
        )
        return own + [self.link(t) or kind for t, kind in zip(self._hidden, ranked, strict=True)]

    def nested(self, values: Sequence[tf.Tensor]) -> Nest:
        """Returns the values of `returned` as a dict, if the model returns one."""
        keys = self._graph.output_keys
        return dict(zip(keys, values, strict=True)) if len(keys) == len(values) else list(values)


def flat(found: Sequence[Output]) -> list[tf.Tensor]:
    """Lists the tensors of some outputs, to be fetched."""
    return [tensor for each in found for tensor in each]


def nested(values: Sequence[tf.Tensor]) -> list[Output]:
    """Undoes `flat`."""
    return [Output(*values[start : start + 3]) for start in range(0, len(values), 3)]


def _is_comparable(value: Value) -> bool:
    return value.tensor.dtype.is_floating and value.node.is_activation


def _maker(tensor: tf.Tensor) -> tf.Operation:
    return _maker(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor.op

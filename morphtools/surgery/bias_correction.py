"""Folds what dead channels still pass on into the layers that read them.

A channel whose gamma is zero puts out a constant: its beta, after the activation. What that adds
to the next layer's output goes into that layer's bias, or into the mean of the batch norm after
it. This is exact unless the layer pads, and then the mean over all positions is folded.
"""

from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from morphtools.costs.network import Network
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Node, Value, weight_behind
from morphtools.graph.interpreter import Interpreter
from morphtools.keras_compat.protocols import Nest
from morphtools.surgery.offsets import Offsets
from morphtools.surgery.surgery import Surgery
from morphtools.surgery.weight_slices import take


def fold(network: Network[KerasGraph], removed: np.ndarray, inputs: Nest, surgery: Surgery) -> None:
    """Runs the original on one batch, and corrects the model that was cut.

    `removed` is the mask of channels that are dead and go.
    """
    if not removed.any():
        return
    graph = network.graph
    interpreter = Interpreter(graph)
    with interpreter.graph.as_default():
        found = steps(network, removed, Offsets(graph), graph.tensors, graph.value_of)
    if not found:
        return
    values = interpreter.function([step for _, step in found])(keras.tree.flatten(inputs))
    for (old, _), step in zip(found, values, strict=True):
        # Made-up inputs may lie outside what the model can take.
        finite = np.nan_to_num(step.numpy(), posinf=0, neginf=0)
        part = take(finite, surgery.kept(old)).astype(old.dtype.as_numpy_dtype)
        (new := surgery.copy_of(old)).assign(new.numpy() + surgery.scaled(old, part))


def lost_inputs(network: Network, removed: np.ndarray) -> dict[Node, tuple[Value, np.ndarray]]:
    """Returns the input of each product that sums over removed channels, and their mask on it."""
    found = {}
    for product in network.products:
        if (at := product.layout) is None or product.is_channelwise:
            continue
        axis = network.channels.axis(at.data, at.data_axis)
        if axis is not None and removed[axis.ids].any():
            trailing = len(at.data.shape or ()) - 1 - at.data_axis
            found[product.node] = at.data, removed[axis.ids].reshape([-1] + [1] * trailing)
    return found


def steps(
    network: Network,
    removed: np.ndarray,
    offsets: Offsets,
    tensors: Mapping[Value, tf.Tensor],
    value_of: Callable[[tf.Tensor], Value | None] = lambda _: None,
) -> list[tuple[tf.Variable, tf.Tensor]]:
    """Returns each bias or mean with what to add to it, as new ops in the graph of `tensors`.

    `value_of` is needed where a value has further tensors, as behind an identity.
    """
    found, lost = [], lost_inputs(network, removed)
    for product in network.products:
        at = product.layout
        # A quantizer does not keep zero at zero.
        if at is None or product.node not in lost or weight_behind(at.kernel) is None:
            continue
        for offset in offsets.after(product.node):
            # Keras runs a grouped convolution in a function of its own, whose call is repeated.
            path = [product.node, *offset.path]
            if not tensors.keys() >= {at.data, *(node.outputs[0] for node in path)}:
                continue
            value, mask = lost[product.node]
            added = tensors[value] * tf.cast(mask, tensors[value].dtype)
            for node in path:
                output = tensors[node.outputs[0]]
                fed = [
                    added if each is tensors[value] or value_of(each) is value else each
                    for each in output.op.inputs
                ]
                value, added = node.outputs[0], _repeated(output, fed)
            others = [i for i in range(len(value.shape or ())) if i not in offset.axes]
            step = tf.reduce_mean(tf.cast(added, tf.float64), others) * offset.sign / offset.uses
            found.append((offset.variable, tf.reshape(step, offset.variable.shape)))
    return found


def _repeated(output: tf.Tensor, inputs: list[tf.Tensor]) -> tf.Tensor:
    """Adds the op of a tensor once more, on other inputs, and returns the same output of it."""
    op = output.graph.create_op(output.op.type, inputs, attrs=dict(output.op.node_def.attr))
    found = op.outputs[output.value_index]
    found.set_shape(output.shape)  # That of a call is not inferred.
    return found

"""Folds what dead channels still pass on into the layers that read them.

A channel whose gamma is zero puts out a constant: its beta, after the activation. What that adds
to the next layer's output goes into that layer's bias, or into the mean of the batch norm after
it. This is exact unless the layer pads, and then the mean over all positions is folded.
"""

import functools

import keras
import numpy as np
import tensorflow as tf

from morphtools.costs.network import Network
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import weight_behind
from morphtools.graph.runner import Runner
from morphtools.keras_compat.protocols import Nest
from morphtools.surgery.offsets import Offset, Offsets
from morphtools.surgery.surgery import Surgery
from morphtools.surgery.weight_slices import take


def fold(network: Network[KerasGraph], removed: np.ndarray, inputs: Nest, surgery: Surgery) -> None:
    """Runs the original on one batch, and corrects the model that was cut.

    `removed` is the mask of channels that are dead and go.
    """
    if not removed.any():
        return
    runner, offsets = Runner(network.graph), Offsets(network.graph)
    tensors, value_of = network.graph.tensors, network.graph.value_of
    found: list[tuple[Offset, tf.Tensor]] = []
    for product in network.products:
        at = product.layout
        # A quantizer does not keep zero at zero.
        if at is None or product.is_channelwise or weight_behind(at.kernel) is None:
            continue
        axis = network.channels.axis(at.data, at.data_axis)
        # Keras runs a grouped convolution in a function of its own, whose call is then repeated.
        if (
            axis is None
            or not removed[axis.ids].any()
            or not tensors.keys() >= {at.data, at.output}
        ):
            continue
        mask = removed[axis.ids].reshape([-1] + [1] * (len(at.data.shape or ()) - 1 - at.data_axis))
        for offset in offsets.after(product.node):
            if not all(node.outputs[0] in tensors for node in offset.path):
                continue
            with runner.graph.as_default():
                value, data = at.data, tensors[at.data]
                added = data * tf.cast(mask, data.dtype)
                for node in (product.node, *offset.path):
                    output = tensors[node.outputs[0]]
                    fed = [added if value_of(each) is value else each for each in output.op.inputs]
                    value, added = node.outputs[0], runner.repeat(output, fed)
                others = [i for i in range(len(value.shape or ())) if i not in offset.axes]
                found.append((offset, tf.reduce_mean(tf.cast(added, tf.float64), others)))
    if not found:
        return
    shifts = runner.function([mean for _, mean in found])(*keras.tree.flatten(inputs))
    for (offset, _), shift in zip(found, shifts, strict=True):
        old = offset.variable
        part = take(shift.numpy().reshape(old.shape), surgery.kept(old)) * offset.sign / offset.uses
        part = part.astype(old.dtype.as_numpy_dtype)
        surgery.edit(surgery.copy_of(old), functools.partial(np.add, part))

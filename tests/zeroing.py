"""Silences channels of any kind, by the channel map. Only the model's outputs can then judge it."""

import numpy as np

from morphtools.frontend import dispatch
from morphtools.selection.analysis import by_weights
from morphtools.surgery import holds


def zero_a_third(model, input_shape=None):
    """Zeroes every weight that makes or reads every third channel, and returns the cost left."""
    graph = holds.pinned(dispatch.flatten(model, input_shape))
    analysis = by_weights(graph, "group_lasso", "flops")
    channels = analysis.channels
    positions = np.arange(channels.count) - np.repeat(channels.bounds[:-1], channels.sizes)
    goes = analysis.is_prunable & (positions % 3 == 1)
    for weight, axes in channels.weights.items():
        values = weight.variable.numpy()
        for index, axis in axes.items():
            np.moveaxis(values, index, 0)[goes[axis.ids]] = 0
        weight.variable.assign(values)
    return analysis.cost_of(~goes)

"""Regularizers for the number of channels."""

from morphtools.v1.network_regularizers import _base


class GammaActivationRegularizer(_base.GammaRegularizer):
    """Gammas, weighed by the number of channels."""

    name, cost_name, _cost = "GammaActivationCount", "Activations", "activations"


class GroupLassoActivationRegularizer(_base.GroupLassoRegularizer):
    """Kernel norms, weighed by the number of channels."""

    name, cost_name, _cost = "GroupLassoActivationCount", "Activations", "activations"

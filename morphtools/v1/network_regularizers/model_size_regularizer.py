"""Regularizers for the number of kernel entries."""

from morphtools.v1.network_regularizers import _base


class GammaModelSizeRegularizer(_base.GammaRegularizer):
    """Gammas, weighed by kernel entries."""

    name, cost_name, _cost = "GammaModelSize", "ModelSize", "params"


class GroupLassoModelSizeRegularizer(_base.GroupLassoRegularizer):
    """Kernel norms, weighed by kernel entries."""

    name, cost_name, _cost = "GroupLassoModelSize", "ModelSize", "params"


class LogisticSigmoidModelSizeRegularizer(_base.LogisticSigmoidRegularizer):
    """Gates, weighed by kernel entries."""

    name, cost_name, _cost = "LogisticSigmoidModelSize", "ModelSize", "params"
